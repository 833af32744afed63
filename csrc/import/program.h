#pragma once

// The contents of a `.pt2` archive: a graph in JSON, two tables that say where its tensors lie, and
// their raw bytes.

#include <map>
#include <string>
#include <vector>

#include "import/graph_reader.h"
#include "import/model_file.h"
#include "import/modes.h"
#include "import/signature.h"

namespace fsdp::detail::importing {

/// A tensor that the graph takes from the model, and not from the caller.
struct Lifted {
  enum class Kind : std::uint8_t {
    Parameter,
    Buffer,
    Scratch,  ///< A buffer that is not persistent, and so is in no state dict.
    Constant,
  };

  Kind kind = Kind::Constant;
  std::string name{};
  Slot slot = 0;
  StoredTensor stored{};
  bool has_values = true;  ///< Not if it was on the meta device.
  bool requires_grad = false;
  bool stays_on_host = false;
};

/// A functional graph doesn't write to a tensor, but has an output with its new value.
struct Mutation {
  std::size_t output = 0;
  std::size_t input = 0;
};

struct Program {
  /// Throws Malformed.
  explicit Program(ModelFile& file);

  std::vector<Lifted> lifted;  ///< The graph's first inputs. The caller's follow.
  std::shared_ptr<Graph> graph;
  std::optional<Signature> signature;
  std::vector<Mutation> mutations;  ///< Its first outputs. The results follow.
  FixedModes modes;
  std::map<std::string, std::string> classes;
  std::string custom_function;
};

}  // namespace fsdp::detail::importing
