#include "gan/images.h"

#include <ATen/CPUGeneratorImpl.h>
#include <torch/types.h>

#include <algorithm>
#include <iostream>
#include <vector>

#include "gan/codecs.h"
#include "gan/models.h"

namespace gan {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kDrawnImages = 2048;

torch::Tensor draw_discs(std::int64_t count, const at::Generator& random) {
  const auto uniform = [&](std::int64_t channels, double low, double high) {
    return torch::empty({count, channels, 1, 1}).uniform_(low, high, random);
  };
  const torch::Tensor steps = torch::arange(kSide);
  const torch::Tensor across = steps - uniform(1, 10, 22);
  const torch::Tensor down = steps.unsqueeze(1) - uniform(1, 10, 22);
  const torch::Tensor inside = (uniform(1, 5, 10) - torch::hypot(across, down)).clamp(0, 1);
  return (inside * uniform(3, 0.3, 1.8)) - 0.9;
}

torch::Tensor to_square(Pixels& pixels) {
  const std::int64_t side = std::min(pixels.width, pixels.height);
  const torch::Tensor middle =
      torch::from_blob(pixels.rgb.data(), {pixels.height, pixels.width, 3}, torch::kByte)
          .narrow(0, (pixels.height - side) / 2, side)
          .narrow(1, (pixels.width - side) / 2, side);
  const torch::Tensor values = (middle.permute({2, 0, 1}) / 127.5) - 1;
  return torch::adaptive_avg_pool2d(values, {kSide, kSide}).contiguous();
}

std::vector<torch::Tensor> read_folder(const fs::path& folder) {
  std::vector<fs::path> files;
  for (auto entry = fs::recursive_directory_iterator(folder); entry != fs::end(entry); ++entry) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  std::vector<torch::Tensor> images;
  for (const fs::path& file : files) {
    if (auto pixels = read_image(file)) {
      images.push_back(to_square(*pixels));
    }
  }
  if (images.size() < files.size()) {
    std::cerr << c10::str("passing over ", files.size() - images.size(),
                          " file(s) that are neither PNG nor JPEG\n");
  }
  return images;
}

}  // namespace

torch::data::datasets::TensorDataset load_images(const fs::path& folder, std::int64_t at_least) {
  const at::Generator random = at::detail::createCPUGenerator(1);
  if (folder.empty()) {
    return torch::data::datasets::TensorDataset(
        draw_discs(std::max(kDrawnImages, at_least), random));
  }
  if (!fs::is_directory(folder)) {
    throw std::runtime_error(c10::str(folder, " is no folder"));
  }
  const std::vector<torch::Tensor> images = read_folder(folder);
  if (std::ssize(images) < at_least) {
    throw std::runtime_error(
        c10::str(folder, " holds ", images.size(), " image(s), and a batch needs ", at_least));
  }
  return torch::data::datasets::TensorDataset(torch::stack(images).index_select(
      0, torch::randperm(std::ssize(images), random, torch::kLong)));
}

void write_picture(const torch::Tensor& images, const fs::path& file) {
  const torch::Tensor bytes =
      ((images.detach().cpu() + 1) * 127.5).round().clamp(0, 255).to(torch::kByte);
  const torch::Tensor framed = torch::constant_pad_nd(bytes, {1, 1, 1, 1}, 255);
  const std::int64_t side = framed.size(2);
  const torch::Tensor grid =
      framed.view({-1, 8, 3, side, side}).permute({0, 3, 1, 4, 2}).contiguous();
  const auto* const first = grid.const_data_ptr<std::uint8_t>();
  write_png(
      {.width = 8 * side, .height = grid.size(0) * side, .rgb = {first, first + grid.numel()}},
      file);
}

}  // namespace gan
