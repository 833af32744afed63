#pragma once

#include <torch/data/datasets/tensor.h>

#include <filesystem>

namespace gan {

/// The PNG and JPEG files below the folder, cropped to squares and scaled, in a seeded random
/// order. With an empty path, coloured discs that it draws itself. Throws if there are fewer than
/// `at_least`.
torch::data::datasets::TensorDataset load_images(const std::filesystem::path& folder,
                                                 std::int64_t at_least);

/// Writes images as a PNG file, eight to a row.
void write_picture(const torch::Tensor& images, const std::filesystem::path& file);

}  // namespace gan
