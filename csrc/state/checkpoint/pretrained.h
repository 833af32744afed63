#pragma once

#include <fsdp/pretrained.h>

#include <functional>
#include <memory>
#include <set>
#include <string>

#include "state/source.h"

namespace fsdp::detail {

/// A folder's tensors, as a module takes them.
struct Conversion {
  std::unique_ptr<Source> source;  ///< It may refer to the stored one.
  std::set<std::string> optional;  ///< The module's keys that the folder may lack.
};

/// `load_pretrained`, for a caller that knows how the files differ from the module. The function
/// is not called for a checkpoint of ours.
LoadReport load_converted(const std::filesystem::path& path, ModuleRef module,
                          const LoadPretrainedOptions& options,
                          const std::function<Conversion(Source& stored)>& convert);

}  // namespace fsdp::detail
