#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace gan {

struct Pixels {
  std::int64_t width = 0;
  std::int64_t height = 0;
  std::vector<std::uint8_t> rgb;  ///< Row by row.
};

/// Unset if the file begins neither as a PNG nor as a JPEG. Throws if it does, but is damaged.
std::optional<Pixels> read_image(const std::filesystem::path& file);

void write_png(const Pixels& pixels, const std::filesystem::path& file);

}  // namespace gan
