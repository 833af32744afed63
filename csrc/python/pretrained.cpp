// Model folders. The package says how `transformers` would turn a folder's tensors into a model's.

#include "state/checkpoint/pretrained.h"

#include <ATen/ops/empty.h>

#include "python/bindings.h"

namespace fsdp::python {
namespace {

using detail::RowRange;
using detail::Source;
using detail::TensorType;
using Renamings = std::map<std::string, std::string>;

// The package has applied the user's function to every name.
Rename renaming(const std::optional<Renamings>& names) {
  if (!names) {
    return {};
  }
  return
      [&all = *names](const std::string& name) { return all.contains(name) ? all.at(name) : name; };
}

// Its error goes to all ranks as text.
template <typename Function>
auto with_error_as_text(const Function& function) {
  const py::gil_scoped_acquire locked;
  try {
    return function();
  } catch (const py::error_already_set& error) {
    detail::fail("{}", py::str(error.value()).cast<std::string>());
  }
}

// The files' tensors as a `Plan` of `_transformers.py` arranges them.
class PlannedSource final : public Source {
 public:
  // With the interpreter lock.
  PlannedSource(Source& stored, const py::object& plan)
      : stored_(&stored),
        renamed_(plan.attr("renamed").cast<Renamings>()),
        convert_(share(plan.attr("convert"))) {
    for (const auto& [key, name] : renamed_) {
      types_[key] = stored.types().at(name);
    }
    for (const auto& [key, empty] :
         plan.attr("converted").cast<std::map<std::string, at::Tensor>>()) {
      types_[key] = TensorType::of(empty);
    }
  }

  [[nodiscard]] std::string place_of(const std::string& key) const override {
    return renamed_.contains(key) ? stored_->place_of(renamed_.at(key))
                                  : "what transformers makes of the files";
  }

  void check(const std::string& key, RowRange rows) override {
    if (renamed_.contains(key)) {
      stored_->check(renamed_.at(key), rows);
    }
  }

  bool have_same_rows(const std::string& one, const std::string& other, RowRange rows) override {
    return renamed_.contains(one) && renamed_.contains(other)
               ? stored_->have_same_rows(renamed_.at(one), renamed_.at(other), rows)
               : detail::same_bits(rows_of(one, rows), rows_of(other, rows));
  }

  void read(const std::string& key, std::int64_t first_row, const at::Tensor& rows) override {
    if (renamed_.contains(key)) {
      stored_->read(renamed_.at(key), first_row, rows);
    } else if (rows.numel() > 0) {
      const at::Tensor target = detail::as_rows(rows);
      target.copy_(rows_of(key, {first_row, target.size(0)}));
    }
  }

  at::Tensor fetch(const std::string& key) override {
    return rows_of(key, types_.at(key).rows()).reshape(types_.at(key).sizes);
  }

 private:
  at::Tensor rows_of(const std::string& key, RowRange rows) {
    if (renamed_.contains(key) || rows.count == 0) {
      at::Tensor result = at::empty(types_.at(key).sizes_of_rows(rows.count), types_.at(key).dtype);
      if (renamed_.contains(key)) {
        stored_->read(renamed_.at(key), rows.first, result);
      }
      return result;
    }
    return with_error_as_text([&] {
      const py::cpp_function fetch([&](const std::string& name) { return stored_->fetch(name); },
                                   Unlocked());
      return (*convert_)(key, rows.first, rows.count, fetch).cast<at::Tensor>();
    });
  }

  Source* stored_;
  Renamings renamed_;
  Shared convert_;
};

detail::Conversion planned(Source& stored, const py::function& make_plan) {
  std::map<std::string, at::Tensor> empties;
  for (const auto& [key, type] : stored.types()) {
    empties[key] = at::empty(type.sizes, at::device(at::kMeta).dtype(type.dtype));
  }
  return with_error_as_text([&] {
    const py::object plan = make_plan(empties);
    return detail::Conversion{std::make_unique<PlannedSource>(stored, plan),
                              plan.attr("optional").cast<std::set<std::string>>()};
  });
}

}  // namespace

void bind_pretrained(py::module_& module) {
  module.def(
      "load_pretrained",
      [](const std::filesystem::path& path, const Node& node, bool strict,
         const std::optional<Renamings>& names, const std::optional<py::function>& make_plan) {
        const LoadReport report = detail::load_converted(
            path, node.module, {strict, renaming(names)},
            [&](Source& s) { return make_plan ? planned(s, *make_plan) : detail::Conversion(); });
        return std::pair(report.missing, report.unexpected);
      },
      Unlocked());
  module.def(
      "save_pretrained",
      [](const std::filesystem::path& folder, const Node& node, std::optional<at::ScalarType> dtype,
         std::int64_t max_file_bytes, const std::optional<Renamings>& names) {
        save_pretrained(folder, node.module, {dtype, max_file_bytes, renaming(names)});
      },
      Unlocked());
}

}  // namespace fsdp::python
