#include "gpt/text.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <system_error>
#include <vector>

namespace gpt {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kParts = 10;
constexpr std::size_t kLongestRun = 2048;

// The bytes begin with a byte order mark.
std::optional<std::string> from_utf16(const std::string& bytes) {
  const std::size_t low = bytes[0] == '\xff' ? 0 : 1;
  std::u16string units;
  for (std::size_t i = 2; i + 1 < bytes.size(); i += 2) {
    units += static_cast<char16_t>(static_cast<unsigned char>(bytes[i + low]) +
                                   (256 * static_cast<unsigned char>(bytes[i + 1 - low])));
  }
  try {
    const std::u8string text = fs::path(units).u8string();  // The standard's one converter.
    return std::string(text.begin(), text.end());
  } catch (const fs::filesystem_error&) {
    return std::nullopt;
  }
}

// Returns nothing for a binary file.
std::optional<std::string> read_file(const fs::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) {
    throw std::system_error(errno, std::generic_category(), "can't read " + path.string());
  }
  std::ostringstream content;
  content << file.rdbuf();
  std::optional<std::string> text = std::move(content).str();
  if (text->starts_with("\xff\xfe") || text->starts_with("\xfe\xff")) {
    text = from_utf16(*text);
  } else if (text->starts_with("\xef\xbb\xbf")) {
    text->erase(0, 3);
  }
  return text && text->find('\0') == std::string::npos ? text : std::nullopt;
}

std::vector<fs::path> files_under(const fs::path& folder) {
  std::vector<fs::path> files;
  for (auto entry = fs::recursive_directory_iterator(folder); entry != fs::end(entry); ++entry) {
    const std::string name = entry->path().filename().string();
    if (name.starts_with('.') || name == "build") {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace

Text read_text(const fs::path& path, std::size_t window) {
  const bool folder = fs::is_directory(path);
  Text text;
  std::string all;
  for (const fs::path& file : folder ? files_under(path) : std::vector{path}) {
    if (const auto content = read_file(file)) {
      all += *content;
      ++text.files;
    }
  }
  if (text.files == 0) {
    throw std::runtime_error(path.string() +
                             (folder ? " holds no text files" : " is not text: save it as UTF-8"));
  }
  if (all.size() < kParts * window) {
    throw std::runtime_error(path.string() + " has " + std::to_string(all.size()) +
                             " bytes of text, and this --context needs " +
                             std::to_string(kParts * window));
  }
  const std::size_t run = std::max(window, std::min(kLongestRun, all.size() / kParts));
  for (std::size_t start = 0; start < all.size(); start += run) {
    (start / run % kParts == kParts - 1 ? text.held_out : text.training).append(all, start, run);
  }
  return text;
}

}  // namespace gpt
