#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

namespace gpt {

struct Text {
  std::string training;
  std::string held_out;  ///< A tenth, taken in runs from all over the text.
  std::size_t files = 0;
};

/// Reads a text file, or those under a folder in the order of their names. In a folder it passes
/// over binary files, hidden entries and `build`. A byte order mark is dropped, and UTF-16 that has
/// one becomes UTF-8. Throws unless both parts hold a window of `window` bytes.
Text read_text(const std::filesystem::path& path, std::size_t window);

}  // namespace gpt
