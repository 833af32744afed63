// Random operators of ATen, with arguments drawn from their schemas, on shards, gradients,
// optimizer state and views of them. One process runs each first, and the ranks must do the same.

#include <ATen/core/dispatch/Dispatcher.h>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include <map>
#include <random>
#include <ranges>
#include <set>
#include <sstream>

#include "param/rows.h"
#include "support/models.h"
#include "support/scale.h"

namespace fsdp::test {
namespace {

// Every overload of these is drawn, and of their in-place and `_foreach_` forms.
constexpr const char* kOperatorNames =
    "abs add addcdiv addcmul addmm all allclose amax amin aminmax any argmax argmin argsort atan2 "
    "atleast_2d bitwise_not cat ceil chunk clamp clamp_max clamp_min clone contiguous copy "
    "copysign cos "
    "count_nonzero cummax cumsum detach diag diagonal diff dist div dot eq equal erf expand "
    "expand_as fill flatten flip floor_divide fmax frexp full_like gather ge gelu gt hypot "
    "index_add index_fill index_select inner isclose isfinite isnan item kron kthvalue le lerp "
    "linalg_vector_norm log1p logical_and logical_not logsumexp lt masked_fill masked_select "
    "matmul max maximum mean median min minimum mm movedim mul nan_to_num nansum narrow ne neg "
    "nonzero norm ones_like outer permute pow prod reciprocal relu remainder renorm repeat "
    "reshape reshape_as roll round rsub scatter select sigmoid sign sin slice softmax sort split "
    "sqrt square squeeze stack std sub sum t tanh threshold tile topk trace transpose tril triu "
    "type_as unbind unfold unsqueeze var view view_as where zero zeros_like";

std::vector<c10::OperatorHandle> all_operators() {
  std::set<std::string> names;
  std::istringstream words(kOperatorNames);
  for (std::string word; words >> word;) {
    for (const char* const prefix : {"aten::", "aten::_foreach_"}) {
      names.insert({prefix + word, prefix + word + "_"});
    }
  }
  std::map<std::string, c10::OperatorHandle> sorted;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    // A parameter's own shape is fixed, and `out=` would resize one.
    if (op && names.contains(name.name) && !op->hasTag(at::Tag::inplace_view) &&
        std::ranges::none_of(op->schema().arguments(), &c10::Argument::is_out)) {
      sorted.emplace(c10::toString(name), *op);
    }
  }
  const auto operators = std::views::values(sorted);
  return {operators.begin(), operators.end()};
}

// A model after one step. The same seed gives the same draws in the plain and the sharded one.
class Subject {
 public:
  Subject(const Run& run, const Mesh& mesh, int seed) : dice_(seed) {
    for (const std::vector<std::int64_t>& sizes :
         {std::vector<std::int64_t>{7, 4}, {7, 4}, {4, 4}, {5}, {2, 3, 4}, {1, 4}, {}}) {
      model_->append(batch(0, static_cast<int>(model_->size()), sizes).requires_grad_());
    }
    run.shard(model_, {.mesh = mesh});
    torch::optim::Adam optimizer(model_->parameters(), 0.1);
    for (const Tensor& p : model_->parameters()) {
      (p * p.sin()).sum().backward();
    }
    optimizer.step();
    for (const Tensor& p : model_->parameters()) {
      const auto& state = dynamic_cast<torch::optim::AdamParamState&>(
          *optimizer.state().at(p.unsafeGetTensorImpl()));
      families_.push_back({p, p.grad(), state.exp_avg()});
    }
  }

  [[nodiscard]] std::vector<Tensor> tensors() const {
    std::vector<Tensor> all;
    for (const auto& family : families_) {
      all.insert(all.end(), family.begin(), family.end());
    }
    return all;
  }

  /// Nothing if the schema has a type that we can't draw.
  std::optional<torch::jit::Stack> draw_arguments(const c10::FunctionSchema& schema) {
    family_ = below(families_.size());
    view_ = below(12);
    role_ = below(3);
    drawn_ = 0;
    torch::jit::Stack stack;
    for (const c10::Argument& argument : schema.arguments()) {
      const bool is_option = argument.name() == "dtype" || argument.name() == "layout" ||
                             argument.name() == "device" || argument.name() == "memory_format";
      if (argument.default_value() && (is_option || below(2) == 0)) {
        stack.push_back(*argument.default_value());
      } else if (auto value = is_option ? std::nullopt : draw(argument)) {
        stack.push_back(*std::move(value));
      } else {
        return std::nullopt;
      }
    }
    return stack;
  }

 private:
  std::int64_t below(std::size_t count) { return static_cast<std::int64_t>(dice_() % count); }

  [[nodiscard]] Tensor viewed(const Tensor& tensor) const {
    switch (tensor.dim() == 0 ? -1 : view_) {
      case 0:
        return tensor.transpose(0, -1);
      case 1:
        return tensor.flatten();
      case 2:
        return tensor.slice(0, 1, 4);
      case 3:
        return tensor.select(-1, 1);
      case 4:
        return tensor.detach();
      default:
        return tensor;
    }
  }

  // Operands of one call mostly have one shape, and no two that are written share memory.
  Tensor draw_tensor(const std::string& name) {
    const Tensor own = viewed(families_[family_][(role_ + drawn_++) % 3]);
    if (name == "mask" || name == "condition") {
      return own.gt(0.0123);
    }
    if (name == "index") {
      return torch::arange(2, device());
    }
    const std::int64_t kind = drawn_ == 1 ? 0 : below(8);
    const std::vector<std::int64_t> sizes = own.sizes().vec();
    if (kind >= 4 && kind < 7) {
      const std::size_t skipped =
          kind == 6 ? sizes.size() : std::min<std::size_t>(kind - 4, sizes.size());
      return batch(0, static_cast<int>(drawn_), at::IntArrayRef(sizes).slice(skipped));
    }
    return kind == 7 ? viewed(families_[below(3)][1]).mul(0.75) : own;
  }

  std::optional<c10::IValue> draw(const c10::Argument& argument) {
    std::string type = argument.type()->str();
    std::erase(type, '?');
    if (type == "Tensor") {
      return draw_tensor(argument.name());
    }
    if (type == "Tensor[]" && argument.name() != "indices") {
      std::vector<Tensor> list{draw_tensor("")};
      --drawn_;
      family_ = (family_ + 1) % std::ssize(families_);
      list.push_back(draw_tensor(""));
      family_ = (family_ + std::ssize(families_) - 1) % std::ssize(families_);
      return list;
    }
    if (type == "int[]") {
      return std::vector<std::vector<std::int64_t>>{{0}, {-1}, {1, 0}, {4, -1}, {}}[below(5)];
    }
    if (type == "Scalar[]") {
      return c10::List<c10::Scalar>({0.5, 2});
    }
    if (type == "Scalar" || type == "float") {
      return std::vector{0.5, 1.0, 2.0, 3.0}[below(4)];
    }
    if (type == "int" || type == "bool") {
      return type == "int" ? c10::IValue(below(4) - 1) : c10::IValue(below(2) == 0);
    }
    return std::nullopt;
  }

  std::mt19937 dice_;
  nn::ParameterList model_;
  std::vector<std::array<Tensor, 3>> families_;
  std::int64_t family_ = 0;
  std::int64_t view_ = 0;
  std::int64_t role_ = 0;
  std::int64_t drawn_ = 0;
};

void require_same_result(const c10::IValue& found, const c10::IValue& expected) {
  if (expected.isList()) {
    REQUIRE(found.toListRef().size() == expected.toListRef().size());
    for (std::size_t i = 0; i < expected.toListRef().size(); ++i) {
      require_same_result(found.toListRef()[i], expected.toListRef()[i]);
    }
    return;
  }
  const auto tensor_of = [](const c10::IValue& value) {
    const Tensor tensor =
        value.isTensor() ? value.toTensor() : torch::scalar_tensor(value.toScalar());
    return (annotations::is_managed(tensor) ? full_tensor(tensor) : tensor).cpu();
  };
  const Tensor ours = tensor_of(found);
  const Tensor theirs = tensor_of(expected);
  REQUIRE(ours.sizes() == theirs.sizes());
  REQUIRE(ours.scalar_type() == theirs.scalar_type());
  REQUIRE(torch::allclose(ours, theirs, 1e-9, 1e-9, /*equal_nan=*/true));
}

bool is_refused(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  try {
    op.callBoxed(stack);
    return false;
  } catch (const c10::Error&) {
    return true;
  }
}

// Each rank compares its own rows.
void require_same_rows(const std::vector<Tensor>& sharded, const std::vector<Tensor>& plain) {
  for (std::size_t i = 0; i < sharded.size(); ++i) {
    const Tensor found = detail::rows_of(sharded[i]).cpu();
    const Tensor expected = detail::own_rows_of(plain[i], *detail::find_sharded(sharded[i])).cpu();
    if (!torch::allclose(found, expected, 1e-9, 1e-9, /*equal_nan=*/true)) {
      FAIL("tensor " << i << " has\n" << found << "\nand not\n" << expected);
    }
  }
}

// Gives what was written values that are moderate and distinct, so that rounding decides no
// comparison.
void refresh(const std::vector<Tensor>& sharded, const std::vector<Tensor>& plain,
             std::vector<std::int64_t>& versions, int step) {
  for (std::size_t i = 0; i < plain.size(); ++i) {
    if (plain[i]._version() != versions[i]) {
      const Tensor values = batch(static_cast<int>(i), step, plain[i].sizes());
      sharded[i].copy_(values);
      versions[i] = plain[i].copy_(values)._version();
    }
  }
}

TEST_CASE("random operators give one process's results", "[random_operators]") {
  static const std::vector<c10::OperatorHandle> operators = all_operators();
  const int seed = GENERATE(range(0, seeds_or(2)));
  const std::vector<Mesh> meshes = all_meshes();
  const Mesh& mesh = meshes[meshes.size() - 1 - (seed % meshes.size())];
  const DefaultDtype dtype(at::kDouble);
  Subject plain(Run(false), mesh, seed);
  Subject sharded(Run(true), mesh, seed);
  const torch::NoGradGuard no_grad;
  std::mt19937 dice(seed);
  std::vector<std::int64_t> versions(plain.tensors().size(), -1);
  require_same_rows(sharded.tensors(), plain.tensors());
  int ran = 0;
  for (int step = 0; step < 600; ++step) {
    const c10::OperatorHandle& op = operators[dice() % operators.size()];
    INFO("seed " << seed << ", step " << step << ": " << op.schema());
    auto expected = plain.draw_arguments(op.schema());
    auto found = sharded.draw_arguments(op.schema());
    if (!expected || !found) {
      continue;
    }
    const bool is_valid = !is_refused(op, *expected);
    if (is_valid) {
      ++ran;
      op.callBoxed(*found);
      for (std::size_t i = 0; i < expected->size(); ++i) {
        require_same_result((*found)[i], (*expected)[i]);
      }
    }
    if (is_valid) {
      require_same_rows(sharded.tensors(), plain.tensors());
    } else if (op.schema().is_mutable()) {
      std::ranges::fill(versions, -1);  // It may have written some before it threw.
    }
    refresh(sharded.tensors(), plain.tensors(), versions, step);
  }
  REQUIRE(ran > 200);
}

}  // namespace
}  // namespace fsdp::test
