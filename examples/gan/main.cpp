#include <c10/core/DefaultDtype.h>
#include <c10/util/typeid.h>

#include <CLI/CLI.hpp>

#include <iostream>

#include "gan/train.h"
#include "parse_arguments.h"

int main(int argc, char** argv) try {
  gan::Options options;
  const CLI::Range positive(std::int64_t{1}, std::int64_t{1'000'000'000}, "POSITIVE");
  CLI::App app("Trains a small GAN, and writes its weights and a picture of its samples.");
  app.option_defaults()->always_capture_default();
  app.add_option("images,--images", options.images, "A folder of PNG or JPEG files")
      ->default_str("discs that it draws");
  app.add_option("--out", options.out, "The folder to write to");
  app.add_option("--steps", options.steps, "Steps of each optimizer")->check(positive);
  app.add_option("--batch", options.batch, "Images a step, over all ranks, which must divide it")
      ->check(positive);
  app.add_option("--width", options.width, "Channels in the outermost layers")
      ->check(CLI::Range(4, 4096));
  app.add_option("--seed", options.seed, "For the weights and the noise");
  app.add_flag("--double", options.double_precision, "Double precision, for comparing runs");
  if (const auto status = parse_arguments(app, argc, argv)) {
    return *status;
  }
  if (options.double_precision) {
    c10::set_default_dtype(caffe2::TypeMeta::Make<double>());
  }
  std::filesystem::create_directories(options.out);
  gan::train(options);
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string("gan: ") + error.what() + "\n";
  return 1;
}
