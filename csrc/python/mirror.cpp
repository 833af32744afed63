#include <fsdp/annotations.h>

#include <string>
#include <vector>

#include "compat/module.h"
#include "module/records.h"
#include "module/scan.h"
#include "python/bindings.h"

namespace fsdp::python {
namespace {

template <typename Value>
using Table = std::vector<std::pair<std::string, Value>>;

// `marked` is what an earlier call left of the module's mirror.
Node make_node(const std::string& type, const Node* marked, const Table<at::Tensor>& parameters,
               const Table<at::Tensor>& buffers, const Table<Node>& children) {
  const auto module = std::make_shared<detail::ModuleWithoutMembers>(type);
  for (const auto& [name, tensor] : parameters) {
    compat::parameter_table(*module).insert(name, tensor);
  }
  for (const auto& [name, tensor] : buffers) {
    module->register_buffer(name, tensor);
  }
  for (const auto& [name, child] : children) {
    module->register_module(name, child.module);
  }
  if (marked != nullptr) {
    for (const auto& [mark, unused] : annotations::mark_index(*marked->module)) {
      annotations::set_mark(*module, mark);
    }
  }
  return {module};
}

// The garbage collector can't see what a C++ module holds. Returns the marks.
std::vector<std::string> keep_only_marks(const Node& node) {
  torch::nn::Module& module = *node.module;
  auto& buffers = annotations::MarkTable::table(module);
  auto index = annotations::mark_index(module);
  for (const auto& buffer : buffers) {
    index.erase(buffer.key());
  }
  buffers.clear();
  compat::parameter_table(module).clear();
  for (const std::string& name : module.named_children().keys()) {
    module.unregister_module(name);
  }
  std::vector<std::string> marks;
  for (const auto& [mark, unused] : index) {
    annotations::set_mark(module, marks.emplace_back(mark));
  }
  return marks;
}

}  // namespace

void bind_mirror(py::module_& module) {
  py::class_<Node>(module, "Node")
      .def(py::init(&make_node))
      .def("parameters",
           [](const Node& node) { return compat::parameter_table(*node.module).pairs(); })
      .def("address",
           [](const Node& node) { return std::bit_cast<std::uintptr_t>(node.module.get()); })
      .def("is_root",
           [](const Node& node) {
             const auto record = detail::find_record(*node.module);
             return record && record->is_root;
           })
      .def("keep_only_marks", keep_only_marks);
}

}  // namespace fsdp::python
