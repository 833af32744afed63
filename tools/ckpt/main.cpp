#include <CLI/CLI.hpp>

#include <exception>
#include <iostream>

#include "commands.h"
#include "support/fail.h"

namespace {

int run(int argc, char** argv) {
  constexpr int kUsage = 2;
  CLI::App app("Looks at, checks and merges checkpoints. It needs no model and no ranks.",
               "fsdp-ckpt");
  app.require_subcommand(1);
  std::filesystem::path path;
  const auto add_command = [&](const char* name, const char* description) {
    CLI::App* const command = app.add_subcommand(name, description);
    command
        ->add_option("path", path,
                     "A checkpoint, a Hugging Face model folder or a safetensors file")
        ->required();
    return command;
  };

  bool list_tensors = false;
  CLI::App* const inspect = add_command("inspect", "Say what it holds");
  inspect->add_flag("--tensors", list_tensors, "List every tensor");

  CLI::App* const verify =
      add_command("verify", "Read all of it; the status is 1 if any is damaged");

  fsdp::ckpt::MergeOptions options;
  CLI::App* const merge =
      add_command("merge", "Write a model's whole tensors to one safetensors file");
  merge->add_option("output", options.output, "The file to write")->required();
  CLI::Option* const model =
      merge->add_option("--model", options.model, "Which, if it holds several");
  merge->add_flag("--all", options.all, "Every tensor, optimizers' too")->excludes(model);
  merge->add_option("--dtype", options.dtype, "Convert floating-point tensors")
      ->transform(CLI::IsMember({"F64", "F32", "F16", "BF16"}, CLI::ignore_case));
  merge->add_flag("--force", options.force, "Replace the output if it exists");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsage;
  }
  if (inspect->parsed()) {
    fsdp::ckpt::inspect(path, list_tensors);
  } else if (verify->parsed()) {
    fsdp::ckpt::verify(path);
  } else {
    fsdp::ckpt::merge(path, options);
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "fsdp-ckpt: " << fsdp::detail::reason_of(error) << '\n';
    return 1;
  }
}
