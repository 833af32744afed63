#pragma once

// For the tests of state dicts and checkpoints.

#include <filesystem>
#include <functional>
#include <initializer_list>
#include <string>

#include "support/models.h"

namespace fsdp::test {

namespace fs = std::filesystem;

/// Has every awkward kind of parameter: tied, zero-dim, one-row, empty, held by no member, of
/// another dtype, and never used. Its buffers don't depend on the batch.
struct Awkward : nn::Module {
  explicit Awkward(std::uint64_t seed = 0);

  Tensor loss(int rank, int step);
  void train_steps(torch::optim::Optimizer& optimizer, int first, int end);

  nn::Embedding tokens{nullptr};
  nn::Linear hidden{nullptr};
  nn::Linear unused{nullptr};
  nn::Linear head{nullptr};
  Tensor scale;
  Tensor one_row;
  Tensor empty;
  Tensor wide;
  Tensor count;
};

/// Parameters and buffers of a plain model.
StateDict plain_state(const nn::Module& module);

/// The same keys, in any order, with the same dtypes and shapes. A tolerance of 0 means the same
/// values.
void require_same(const StateDict& found, const StateDict& expected, double tolerance = 0);
void require_same(const OptimizerStateDict& found, const OptimizerStateDict& expected);

/// An empty folder that all ranks see. Every rank must make it, and it goes when all have left it.
class SharedFolder {
 public:
  SharedFolder();
  ~SharedFolder();
  SharedFolder(const SharedFolder&) = delete;
  SharedFolder& operator=(const SharedFolder&) = delete;

  [[nodiscard]] const fs::path& path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }

 private:
  fs::path path_;
};

/// Rank 0 does it, while no other rank does anything.
void on_rank_0(const std::function<void()>& work);

/// The first `size` ranks do it, in a world of their own.
void in_world_of(int size, const std::function<void(const World&)>& work);

/// pip's LibTorch exports a `std::filesystem::remove_all` of its own, which crashes.
void remove_tree(const fs::path& folder);

std::string read_file(const fs::path& path);
void write_file(const fs::path& path, const std::string& bytes);
std::vector<std::string> entries_of(const fs::path& folder);

/// Replaces the first occurrence, which must exist.
std::string replaced(std::string text, const std::string& from, const std::string& to);

/// Gives an edited manifest the checksum that it now needs.
std::string resealed(std::string manifest);

std::string safetensors_file(const std::string& header, const std::string& data);

/// The work must throw a CheckpointError with all the phrases, and the same one on every rank.
void require_file_error(const std::function<void()>& work,
                        std::initializer_list<std::string> phrases);

}  // namespace fsdp::test
