#pragma once

#include <torch/serialize/archive.h>

#include <functional>
#include <string>

#include "state/files/file.h"

namespace fsdp::detail {

/// Loads the file to the CPU, and hands it to `read`. What LibTorch throws in either becomes a
/// CheckpointError that names the file and what it was to be, such as "a module".
void read_archive(const fs::path& file, const std::string& kind,
                  const std::function<void(torch::serialize::InputArchive&)>& read);

/// Throws for a tensor of the archive that reaches beyond its memory. LibTorch doesn't look.
void require_within_storage(const std::string& name, const at::Tensor& tensor);

/// Writes what `fill` puts in beside the file, and then puts it in the file's place.
void write_archive(const fs::path& file,
                   const std::function<void(torch::serialize::OutputArchive&)>& fill);

/// Puts other values in some places, until it goes.
template <typename Value>
class Swaps {
 public:
  Swaps() = default;
  Swaps(const Swaps&) = delete;
  Swaps& operator=(const Swaps&) = delete;

  ~Swaps() {
    for (; !before_.empty(); before_.pop_back()) {
      *before_.back().first = std::move(before_.back().second);
    }
  }

  void put(Value& place, Value value) {
    before_.emplace_back(&place, std::exchange(place, std::move(value)));
  }

 private:
  std::vector<std::pair<Value*, Value>> before_;
};

}  // namespace fsdp::detail
