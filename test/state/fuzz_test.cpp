// Mutates the files of a checkpoint and of a model folder. A load must succeed, or throw one of our
// own errors and change nothing. FSDP_FUZZ_ROUNDS and FSDP_FUZZ_SEED set the run.

#include <c10/util/env.h>

#include <cstring>
#include <random>

#include "state/files/checksum.h"
#include "support/saved.h"

namespace fsdp::test {
namespace {

class Mutator {
 public:
  explicit Mutator(std::uint64_t seed) : random_(seed) {}

  std::size_t below(std::size_t bound) { return bound == 0 ? 0 : random_() % bound; }

  // Mostly swaps one JSON token for another, so that the result still parses.
  std::string mutate(std::string text) {
    static const std::vector<std::string> tokens{"0",
                                                 "1",
                                                 "2",
                                                 "7",
                                                 "-1",
                                                 "0.5",
                                                 "1e308",
                                                 "1e999",
                                                 "2147483648",
                                                 "72057594037927936",
                                                 "9223372036854775807",
                                                 "18446744073709551615",
                                                 "null",
                                                 "true",
                                                 "[]",
                                                 "{}",
                                                 "[[0,0,0]]",
                                                 "\"\"",
                                                 "\"BOOL\"",
                                                 "\"C64\"",
                                                 "\"U64\"",
                                                 "\"I32\"",
                                                 "\"F8_E8M0\"",
                                                 "\"..\"",
                                                 "\"step\"",
                                                 "\"scale\"",
                                                 "\"tuple\"",
                                                 R"("\u0000")",
                                                 "\"rank-00000.safetensors\""};
    const std::size_t at = below(text.size());
    switch (below(8)) {
      case 0:
        return text.erase(at, 1 + below(40));
      case 1:
        return text.insert(at, text.substr(below(text.size()), below(60)));
      case 2:
        return text.replace(at, 1, 1, static_cast<char>(below(256)));
      default:
        const std::size_t before = text.find_first_of(below(2) == 0 ? "[," : ":{", at);
        const std::size_t after = text.find_first_of("[]{},:", before + 1);
        return before == std::string::npos || after == std::string::npos
                   ? text
                   : text.replace(before + 1, after - before - 1, tokens[below(tokens.size())]);
    }
  }

  // Most of the time the checksums are made right again, or they would stop every mutation.
  void damage(const fs::path& path) {
    const std::string bytes = read_file(path);
    const fs::path manifest = path.parent_path() / "manifest.json";
    if (below(10) == 0) {
      write_file(path, mutate(bytes));
    } else if (path.extension() == ".json") {
      write_file(path, path == manifest ? resealed(mutate(bytes)) : mutate(bytes));
    } else {
      std::uint64_t length = 0;
      std::memcpy(&length, bytes.data(), sizeof length);
      const std::string old = bytes.substr(sizeof length, length);
      const std::string header = mutate(old);
      write_file(path, safetensors_file(header, bytes.substr(sizeof length + length)));
      if (fs::exists(manifest)) {
        const auto seal = [](std::size_t size, const std::string& text) {
          return c10::str(size, R"(,"header_checksum":")", detail::checksum_of(text));
        };
        write_file(manifest, resealed(replaced(read_file(manifest), seal(bytes.size(), old),
                                               seal(fs::file_size(path), header))));
      }
    }
  }

 private:
  std::mt19937_64 random_;
};

TEST_CASE("mutated files load, or are refused and change nothing", "[.][fuzz]") {
  const auto setting = [](const char* name, const char* otherwise) {
    return std::stoll(c10::utils::get_env(name).value_or(otherwise));
  };
  const SharedFolder folder;
  Awkward sharded;
  shard_children(sharded);
  torch::optim::Adam trained(distinct_parameters(sharded));
  sharded.train_steps(trained, 0, 1);
  c10::Dict<std::string, std::int64_t> table;
  table.insert("a", 1);
  table.insert("b", 2);
  const Values values{{"dict", table},
                      {"list", std::vector<double>{1}},
                      {"raw", "\xff"},
                      {"tensor", torch::ones({2})}};
  save_checkpoint(folder / "checkpoint", sharded, trained, {.step = 1, .values = values});
  save_pretrained(folder / "model", sharded, {.max_file_bytes = 400});
  on_rank_0([&] {  // Without a manifest, as another library's pieces are.
    fs::create_directory(folder / "pieces");
    for (const std::string& name : entries_of(folder / "checkpoint")) {
      if (name != "manifest.json") {
        fs::copy(folder / "checkpoint" / name, folder / "pieces" / ("x" + name));
      }
    }
  });

  // From here each rank works alone, on its own copy and with its own seed.
  Mutator mutator((setting("FSDP_FUZZ_SEED", "1") * ranks()) + rank());
  const fs::path copy = folder / std::to_string(rank());
  const std::int64_t rounds = setting("FSDP_FUZZ_ROUNDS", "1500");
  Awkward model(1);
  torch::optim::Adam optimizer(distinct_parameters(model));
  std::int64_t refused = 0;
  for (std::int64_t round = 0; round < rounds; ++round) {
    const std::string kind =
        std::array{"checkpoint", "checkpoint", "model", "pieces"}.at(round % 4);
    INFO("round " << round << ", left in " << copy);
    remove_tree(copy);
    fs::copy(folder / kind, copy);
    const std::vector<std::string> names = entries_of(copy);
    mutator.damage(copy / names[round % 4 == 0 ? 0 : mutator.below(names.size())]);
    const std::int64_t version = model.scale._version();
    try {
      if (kind == "model") {
        load_pretrained(copy, model, {.strict = false});
      } else {
        load_checkpoint(copy, model, optimizer, {.strict = false});
      }
    } catch (const Error& error) {
      INFO(error.what());
      REQUIRE(typeid(error) != typeid(Error));  // That would be one that no check had foreseen.
      REQUIRE(model.scale._version() == version);
      ++refused;
    }
  }
  REQUIRE(refused > rounds / 2);
  REQUIRE(refused < rounds);
}

}  // namespace
}  // namespace fsdp::test
