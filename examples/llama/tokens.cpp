#include "llama/tokens.h"

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>

#include <stdexcept>
#include <vector>

namespace llama {
namespace {

// Mapped, so that the ranks share one copy, however large.
torch::Tensor map_tokens(const std::filesystem::path& path, std::int64_t least) {
  if (!std::filesystem::is_regular_file(path)) {
    throw std::runtime_error("there is no such file");
  }
  const auto bytes = static_cast<std::int64_t>(std::filesystem::file_size(path));
  if (bytes % 4 != 0) {
    throw std::runtime_error(
        fmt::format("it has {} bytes; expected 4 for each token, as make_tokens.py writes", bytes));
  }
  if (bytes / 4 < least) {
    throw std::runtime_error(fmt::format(
        "it has {} tokens, and one window needs {}. Lower --context.", bytes / 4, least));
  }
  return torch::from_file(path.string(), /*shared=*/false, bytes / 4, torch::kInt);
}

void check_tokens(const torch::Tensor& tokens, std::int64_t vocabulary) {
  const auto* const begin = tokens.const_data_ptr<std::int32_t>();
  for (std::int64_t i = 0; i < tokens.numel(); ++i) {
    if (begin[i] < 0 || begin[i] >= vocabulary) {
      throw std::runtime_error(
          fmt::format("token {} at position {} is outside the model's vocabulary of {}. Make the "
                      "file with make_tokens.py and this model.",
                      begin[i], i, vocabulary));
    }
  }
}

}  // namespace

TokenFile::TokenFile(const std::filesystem::path& path, std::int64_t vocabulary,
                     std::int64_t context, std::optional<std::uint64_t> seed)
    : seed_(seed) {
  try {
    const torch::Tensor tokens = map_tokens(path, context + 1);
    check_tokens(tokens, vocabulary);
    windows_ = tokens.unfold(0, context + 1, context);
  } catch (const c10::Error& error) {
    throw std::runtime_error(fmt::format("{}: {}", path.string(), error.what_without_backtrace()));
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("{}: {}", path.string(), error.what()));
  }
}

torch::Tensor TokenFile::take(std::int64_t first, std::int64_t count) {
  std::vector<torch::Tensor> rows;
  for (std::int64_t number = first; number < first + count; ++number) {
    if (const std::int64_t epoch = number / windows(); epoch != epoch_) {
      epoch_ = epoch;
      order_ = seed_ ? torch::randperm(windows(), at::detail::createCPUGenerator(*seed_ + epoch),
                                       torch::kLong)
                     : torch::arange(windows());
    }
    rows.push_back(windows_[order_[number % windows()].item<std::int64_t>()]);
  }
  return torch::stack(rows).to(torch::kLong);
}

}  // namespace llama
