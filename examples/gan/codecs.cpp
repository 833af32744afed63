#include "gan/codecs.h"

#include <png.h>

#include <array>
#include <cstdio>
#include <fstream>
#include <memory>
#include <stdexcept>
#include <string>

// It needs <cstdio> first.
#include <jpeglib.h>

namespace gan {
namespace {

constexpr std::int64_t kMaxPixels = 200'000'000;

Pixels room_for(std::uint32_t width, std::uint32_t height) {
  if (static_cast<std::int64_t>(width) * height > kMaxPixels) {
    throw std::runtime_error("it has more than " + std::to_string(kMaxPixels) + " pixels");
  }
  return {width, height, std::vector<std::uint8_t>(std::size_t{3} * width * height)};
}

// Transparent parts come out black.
Pixels decode_png(const std::string& bytes) {
  png_image image{};
  image.version = PNG_IMAGE_VERSION;
  const std::unique_ptr<png_image, decltype(&png_image_free)> owner(&image, &png_image_free);
  if (png_image_begin_read_from_memory(&image, bytes.data(), bytes.size()) != 0) {
    Pixels pixels = room_for(image.width, image.height);
    image.format = PNG_FORMAT_RGB;
    image.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;  // NOLINT(*-signed-bitwise): libpng's macro.
    if (png_image_finish_read(&image, nullptr, pixels.rgb.data(), 0, nullptr) != 0) {
      return pixels;
    }
  }
  throw std::runtime_error(image.message);
}

[[noreturn]] void throw_jpeg_error(j_common_ptr decoder) {
  std::array<char, JMSG_LENGTH_MAX> message{};
  decoder->err->format_message(decoder, message.data());
  throw std::runtime_error(message.data());
}

Pixels decode_jpeg(const std::string& bytes) {
  jpeg_error_mgr errors{};
  jpeg_decompress_struct decoder{};
  decoder.err = jpeg_std_error(&errors);
  errors.error_exit = throw_jpeg_error;
  errors.emit_message = [](j_common_ptr common, int level) {
    if (level < 0) {  // A warning, after which it would make up the rest of the picture.
      throw_jpeg_error(common);
    }
  };
  jpeg_create_decompress(&decoder);
  const std::unique_ptr<jpeg_decompress_struct, decltype(&jpeg_destroy_decompress)> owner(
      &decoder, &jpeg_destroy_decompress);
  jpeg_mem_src(&decoder, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
  jpeg_read_header(&decoder, TRUE);
  Pixels pixels = room_for(decoder.image_width, decoder.image_height);
  decoder.out_color_space = JCS_RGB;
  jpeg_start_decompress(&decoder);
  while (decoder.output_scanline < decoder.output_height) {
    JSAMPROW row = pixels.rgb.data() + (3 * pixels.width * decoder.output_scanline);
    jpeg_read_scanlines(&decoder, &row, 1);
  }
  return pixels;
}

}  // namespace

std::optional<Pixels> read_image(const std::filesystem::path& file) try {
  std::ifstream stream(file, std::ios::binary);
  if (!stream) {
    throw std::runtime_error("it can't be opened");
  }
  std::string bytes(4, '\0');
  stream.read(bytes.data(), std::ssize(bytes));
  const bool is_png = bytes == "\x89PNG";
  if (!is_png && !bytes.starts_with("\xff\xd8\xff")) {
    return std::nullopt;
  }
  bytes.append(std::istreambuf_iterator<char>(stream), {});
  return is_png ? decode_png(bytes) : decode_jpeg(bytes);
} catch (const std::runtime_error& error) {
  throw std::runtime_error("can't read \"" + file.string() + "\": " + error.what());
}

void write_png(const Pixels& pixels, const std::filesystem::path& file) {
  png_image image{};
  image.version = PNG_IMAGE_VERSION;
  image.width = pixels.width;
  image.height = pixels.height;
  image.format = PNG_FORMAT_RGB;
  if (png_image_write_to_file(&image, file.c_str(), 0, pixels.rgb.data(), 0, nullptr) == 0) {
    throw std::runtime_error("can't write \"" + file.string() + "\": " + image.message);
  }
}

}  // namespace gan
