#include "import/custom_function.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <vector>

namespace fsdp::detail::importing {
namespace {

bool has(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

struct StackFrame {
  std::string_view place;
  std::string_view source;
};

// Whether a `forward` is all that the line calls.
bool calls_only_forward(std::string_view source) {
  return has(source, "forward(") &&
         std::ranges::count(source, '(') == (has(source, "super(") ? 2 : 1);
}

// The frames of functions named `forward`, except PyTorch's own, generated ones and mere wrappers.
std::vector<StackFrame> forwards_in(std::string_view trace) {
  const std::vector<std::string_view> lines = c10::split(trace, '\n');
  std::vector<StackFrame> frames;
  for (std::size_t i = 0; i < lines.size(); ++i) {
    const std::string_view line = lines[i];
    const std::string_view source = i + 1 < lines.size() ? lines[i + 1] : "";
    if (line.ends_with(", in forward") && !has(line, "/torch/") && !has(line, "<eval_with_key>") &&
        (!source.ends_with("(*args, **kwargs)") || has(source, ".apply("))) {
      frames.push_back({.place = line.substr(line.find_first_not_of(' ')), .source = source});
    }
  }
  return frames;
}

}  // namespace

std::string custom_function_in(const Json& metadata) {
  const std::string trace = metadata.value("stack_trace", "");
  const std::vector<StackFrame> frames = forwards_in(trace);
  const std::string place(frames.empty() ? "at a place that the file doesn't name"
                                         : frames.back().place);
  if (metadata.contains("source_fn_stack")) {  // A strict export says so.
    const bool is_custom = has(metadata.value("source_fn_stack", ""), ",autograd.Function");
    return is_custom ? place : "";
  }
  // Otherwise it is a `forward` that no call of a module accounts for, nor a call by that name.
  const std::string modules = metadata.value("nn_module_stack", "");
  std::ptrdiff_t accounted = std::ranges::count_if(
      c10::split(modules, ';'), [](std::string_view call) { return !has(call, ",torch.nn."); });
  bool applies = false;
  for (std::size_t i = 0; i + 1 < frames.size(); ++i) {
    accounted += calls_only_forward(frames[i].source) ? 1 : 0;
    applies |= has(frames[i].source, ".apply(");
  }
  return applies || (!modules.empty() && std::ssize(frames) > accounted) ? place : "";
}

}  // namespace fsdp::detail::importing
