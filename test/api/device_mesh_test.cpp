#include "support/models.h"

namespace fsdp::test {
namespace {

DeviceMesh two_axes() {
  return DeviceMesh({{"outer"}, {"inner", ranks() % 2 == 0 ? 2 : 1}}, world());
}

// Runs the collective on every rank's input in one process, and then on the mesh. The loss has a
// gradient penalty, and so needs a second derivative.
void check_collective(
    const DeviceMesh& mesh, const std::function<Tensor(int index)>& input_of,
    const std::function<Tensor(const std::vector<Tensor>&, int index)>& in_one_process,
    const std::function<Tensor(const Tensor&)>& on_the_mesh) {
  const auto loss_of = [](const Tensor& result, int index) {
    return result.mul_(index + 1).sin().sum();
  };
  const auto derivatives = [](const Tensor& loss, const std::vector<Tensor>& inputs, int index) {
    const auto first = torch::autograd::grad({loss}, inputs, {}, true, /*create_graph=*/true);
    Tensor penalty = loss.new_zeros({});
    for (const Tensor& each : first) {
      penalty = penalty + each.square().sum();
    }
    return std::pair(first[index], torch::autograd::grad({penalty}, inputs)[index]);
  };
  const DefaultDtype precise(at::kDouble);
  std::vector<Tensor> inputs(mesh.size());
  std::ranges::generate(inputs,
                        [&, index = 0]() mutable { return input_of(index++).requires_grad_(); });
  Tensor total = torch::zeros({}, device());
  for (int index = 0; index < mesh.size(); ++index) {
    total = total + loss_of(in_one_process(inputs, index).clone(), index);
  }
  const auto expected = derivatives(total, inputs, mesh.rank());

  const Tensor own = input_of(mesh.rank()).requires_grad_();
  const Tensor result = on_the_mesh(own);
  REQUIRE(torch::allclose(result, in_one_process(inputs, mesh.rank())));
  const auto found = derivatives(loss_of(result, mesh.rank()), {own}, 0);
  REQUIRE(torch::allclose(found.first, expected.first));
  REQUIRE(torch::allclose(found.second, expected.second));
}

}  // namespace

TEST_CASE("a mesh gives a sub-mesh and a group for each axis", "[device_mesh]") {
  const DeviceMesh mesh = two_axes();
  const int inner = mesh["inner"].size();
  REQUIRE(mesh.size() == ranks());
  REQUIRE(mesh.axes()[0].size == ranks() / inner);
  REQUIRE(mesh["inner"].rank() == rank() % inner);
  REQUIRE(mesh["outer"].rank() == rank() / inner);
  REQUIRE(mesh.select({"inner", "outer"}).rank() == rank());
  const std::vector<int> members = mesh["outer"].ranks();
  REQUIRE(members.back() == ranks() - inner + (rank() % inner));
  for (int time = 0; time < 2 && ranks() > 1; ++time) {
    std::vector<Tensor> tensors{torch::full({2}, rank(), device())};
    if (const auto work = mesh["outer"].new_group()->allreduce(tensors)) {
      work->wait();
    }
    REQUIRE(tensors[0][1].item<int>() == std::reduce(members.begin(), members.end()));
  }
}

TEST_CASE("a mesh that doesn't fit is refused by its axis", "[device_mesh]") {
  const auto make = [](const std::vector<MeshAxis>& axes) { return DeviceMesh(axes, world()); };
  require_refusal([&] { make({{"data"}, {"expert", ranks() + 1}}); },
                  {"axis 'expert' has the size"});
  require_refusal([&] { make({{"data"}, {"expert"}}); }, {"axis 'expert' has the size -1"});
  require_refusal([&] { make({{"data"}, {"data", 1}}); }, {"two axes named 'data'"});
  require_disagreement([&] { make({{"data", 1}}); }, {"axes 'data' have 1 rank"});
  require_disagreement([&] { make({{rank() == 0 ? "expert" : "tensor"}}); },
                       {"the axis 'expert'", "the axis 'tensor'"});
  const DeviceMesh mesh = make({{"expert"}});
  require_refusal([&] { std::ignore = mesh["tensor"]; }, {"no axis 'tensor', only 'expert'"});
  const Tensor odd = torch::ones({2, (2 * ranks()) + 1}, device());
  require_disagreement([&] { register_slice(*nn::Identity(), "odd", odd, mesh, 1); },
                       {"can't split dim 1", "along 'expert'"});
  require_disagreement([&] { differentiable::reduce_scatter(odd, mesh, -1); }, {"along 'expert'"});
  require_refusal([&] { differentiable::all_to_all(odd, {3}, mesh); }, {"along 'expert'"});
  require_disagreement([&] { TokenDispatch(odd, torch::zeros({2}, at::kLong), ranks() + 1, mesh); },
                       {"experts among", "along 'expert'"});
  require_refusal([&] { TokenDispatch(odd, torch::full({2}, ranks()), ranks(), mesh); },
                  {"choices from"});
  require_disagreement([&] { differentiable::all_gather(odd.narrow(1, 0, rank() + 1), mesh); },
                       {"along 'expert'", "rank 1 has Float[2, 2] where rank 0 has Float[2, 1]"});

  nn::Linear layer(2, 2);
  if (rank() == 0) {
    declare_slice(layer->weight, mesh);
  }
  require_disagreement([&] { shard(layer); }, {"a slice of dim 0 along 'expert'"});
}

TEST_CASE("the differentiable collectives have the derivatives of one process", "[device_mesh]") {
  const DeviceMesh both = two_axes();
  for (const DeviceMesh& mesh : {both, both["outer"], both["inner"]}) {
    const int size = mesh.size();
    const int group = mesh.ranks().front();  // Other groups have other shapes.
    const auto input_of = [&](int index) {
      return batch(index, group, {size, 2L * size, group + 1});
    };
    const auto sum_of = [](const std::vector<Tensor>& all) { return torch::stack(all).sum(0); };
    check_collective(
        mesh, input_of, [&](const auto& all, int /*index*/) { return sum_of(all); },
        [&](const Tensor& own) { return differentiable::all_reduce(own, mesh); });
    for (const int dim : {0, -2}) {
      check_collective(
          mesh, input_of, [&](const auto& all, int /*index*/) { return torch::cat(all, dim); },
          [&](const Tensor& own) { return differentiable::all_gather(own, mesh, dim); });
      check_collective(
          mesh, input_of,
          [&](const auto& all, int index) { return sum_of(all).chunk(size, dim)[index]; },
          [&](const Tensor& own) { return differentiable::reduce_scatter(own, mesh, dim); });
    }
    const auto rows_from = [&](int sender) {
      std::vector<std::int64_t> rows(size);
      std::ranges::generate(rows,
                            [&, to = 0]() mutable { return to++ == 1 ? 0 : (sender + to) % 3; });
      return rows;
    };
    check_collective(
        mesh,
        [&](int index) {
          const std::vector<std::int64_t> rows = rows_from(index);
          return batch(index, 0, {std::reduce(rows.begin(), rows.end()), 3});
        },
        [&](const std::vector<Tensor>& all, int index) {
          std::vector<Tensor> parts(size);
          for (int sender = 0; sender < size; ++sender) {
            parts[sender] = all[sender].split_with_sizes(rows_from(sender))[index];
          }
          return torch::cat(parts);
        },
        [&](const Tensor& own) {
          return differentiable::all_to_all(own, rows_from(mesh.rank()), mesh).tensor;
        });
  }
}

TEST_CASE("an all-to-all takes a lone element of any stride", "[device_mesh]") {
  const DeviceMesh mesh({{"expert"}}, world());
  std::vector<std::int64_t> rows(ranks());
  rows[(rank() + 1) % ranks()] = 1;
  const Tensor gates = torch::full({1, 3}, 1.0 * rank(), device()).requires_grad_();
  const Tensor sum = differentiable::all_to_all(gates.select(1, 0), rows, mesh).tensor.sum();
  sum.backward();
  REQUIRE(sum.item<int>() == (rank() + ranks() - 1) % ranks());
  REQUIRE(gates.grad().sum().item<int>() == 1);
}

TEST_CASE("ranks that go back through different collectives are told", "[device_mesh]") {
  const DeviceMesh mesh({{"tensor"}}, world());
  const Tensor x = torch::ones({2}, device()).requires_grad_();
  const std::array sums{differentiable::all_reduce(x, mesh), differentiable::all_reduce(x, mesh)};
  require_disagreement([&] { sums.at(rank() % 2).sum().backward(); },
                       {"the backward of differentiable::all_reduce", "the call number"});
}

}  // namespace fsdp::test
