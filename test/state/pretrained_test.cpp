#include "support/saved.h"

namespace fsdp::test {
namespace {

std::string bytes_of(const Tensor& tensor) {
  const Tensor dense = tensor.contiguous();
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

// A file with one float tensor, which may be a box of a larger one.
void write_box(const fs::path& path, const Tensor& box, const std::string& origin = "") {
  const std::string metadata =
      origin.empty() ? ""
                     : R"("__metadata__":{"DCP_SHARDING_INFO":"{\"weight\":{\"saved_offsets\":)" +
                           origin + R"(}}"},)";
  write_file(path,
             safetensors_file(c10::str("{", metadata, R"("weight":{"dtype":"F32","shape":)",
                                       box.sizes(), R"(,"data_offsets":[0,)", box.nbytes(), "]}}"),
                              bytes_of(box)));
}

TEST_CASE("a model goes through a Hugging Face folder, in one file or several",
          "[state][pretrained]") {
  const SharedFolder folder;
  on_rank_0([&] { write_file(folder / "config.json", "{}"); });
  for (const Mesh& mesh : all_meshes()) {
    Awkward model;
    shard_children(model, {.mesh = mesh});
    for (const std::int64_t max_file_bytes : {300, 1'000'000}) {
      save_pretrained(folder.path(), model, {.max_file_bytes = max_file_bytes});
      REQUIRE(fs::exists(folder / "model.safetensors.index.json") == (max_file_bytes == 300));
      Awkward loaded(1);
      shard(loaded);
      load_pretrained(folder.path(), loaded);
      require_same(full_state_dict(loaded), plain_state(Awkward()));
    }
    REQUIRE(entries_of(folder.path()) ==
            std::vector<std::string>{"config.json", "model.safetensors"});
    REQUIRE_THAT(read_file(folder / "model.safetensors"),
                 ContainsSubstring("\"tied\"") && !ContainsSubstring("tokens.weight"));
  }
}

TEST_CASE("floats are converted, and names can be changed or left out", "[state][pretrained]") {
  const SharedFolder folder;
  const Rename rename = [](const std::string& name) {
    return name == "mask" || name == "tied" ? "" : "model." + name;
  };
  Awkward model;
  shard_children(model);
  for (const auto dtype : {torch::kBFloat16, torch::kHalf, torch::kDouble, torch::kFloat8_e4m3fn}) {
    save_pretrained(folder / "a", model, {.dtype = dtype, .rename = rename});
    Awkward loaded(1);
    shard_children(loaded);
    require_refusal([&] { load_pretrained(folder / "a", loaded); }, {"1 missing: 'model.mask'"});
    load_pretrained(folder / "a/model.safetensors", loaded, {.rename = rename});

    StateDict expected = plain_state(Awkward());
    for (auto& item : expected) {
      item.value() =
          item->is_floating_point() ? item->to(dtype).to(item->scalar_type()) : item.value();
    }
    expected["mask"] = plain_state(Awkward(1))["mask"];
    require_same(full_state_dict(loaded), expected);
  }
  const Rename clash = [](const std::string& /*name*/) { return "one"; };
  require_refusal([&] { save_pretrained(folder / "a", model, {.rename = clash}); },
                  {"saved as 'one'"});
  require_refusal([&] { load_pretrained(folder / "a", model, {.rename = clash}); },
                  {"the name 'one'"});
}

// A base model under a prefix, as a model with a head has it.
struct Headed : nn::Module {
  explicit Headed(const std::vector<std::string>& prefixes) {
    for (const std::string& prefix : prefixes) {
      base = register_module(prefix, std::make_shared<Stack>(2));
    }
  }

  std::shared_ptr<Stack> base;
};

TEST_CASE("a base model's keys fit with or without their prefix", "[state][pretrained]") {
  const SharedFolder folder;
  Stack base(2);
  Headed headed({"model"});
  Stack again(2);
  Headed two({"student", "teacher"});
  for (const ModuleRef module : std::initializer_list<ModuleRef>{base, headed, again, two}) {
    shard(module);
  }
  save_pretrained(folder / "base", base);
  load_pretrained(folder / "base", headed);
  save_pretrained(folder / "headed", headed);
  load_pretrained(folder / "headed", again);
  require_same(full_state_dict(again), full_state_dict(base));

  save_pretrained(folder / "two", two);
  require_refusal([&] { load_pretrained(folder / "base", two); }, {"8 missing: 'student."});
  REQUIRE_THROWS_WITH(load_pretrained(folder / "two", again),
                      ContainsSubstring("4 missing") && !ContainsSubstring("strict"));
}

TEST_CASE("stored rotary tables and masks are passed over, and biases are not",
          "[state][pretrained]") {
  const SharedFolder folder;
  nn::Linear old(2, 2);
  const auto attention = old->register_module("attn", std::make_shared<nn::Module>());
  attention->register_buffer("bias", torch::ones({1, 1, 3, 3}));
  attention->register_buffer("masked_bias", torch::ones({}));
  attention->register_module("rotary_emb", std::make_shared<nn::Module>())
      ->register_buffer("inv_freq", torch::ones({4}));
  attention->register_module("attn", std::make_shared<nn::Module>())
      ->register_buffer("bias", torch::ones({3}));
  nn::Linear model(2, 2);
  shard(old);
  shard(model);
  save_pretrained(folder.path(), old);
  REQUIRE(load_pretrained(folder.path(), model, {.strict = false}).unexpected ==
          std::vector<std::string>{"attn.attn.bias"});
}

TEST_CASE("a folder's other files decide which weights are its model", "[state][pretrained]") {
  const SharedFolder folder;
  nn::Embedding model(2, 2);
  shard(model);
  const auto load = [&] { load_pretrained(folder.path(), model); };
  const auto write = [&](const char* name, const std::string& text) {
    on_rank_0([&] { write_file(folder / name, text); });
  };
  write("model.gguf", "");
  require_file_error(load, {"holds only 'model.gguf'"});
  on_rank_0([&] {
    write_box(folder / "model.safetensors", torch::ones({2, 2}));
    write_box(folder / "tuned.safetensors", torch::full({2, 2}, 2.0));
  });
  for (const auto& [config, sum] :
       {std::pair(R"({"limit": Infinity})", 4), std::pair(R"({"transformers_weights": null})", 4),
        std::pair(R"({"transformers_weights": "tuned.safetensors"})", 8)}) {
    write("config.json", config);
    load();
    REQUIRE(full_state_dict(model)["weight"].sum().item<double>() == sum);
  }
  write("adapter_config.json", "{}");
  require_file_error(load, {"an adapter beside its model", "'tuned.safetensors'"});
  write("config.json", R"({"transformers_weights": "gone.safetensors"})");
  require_file_error(load, {"gone.safetensors' is missing", "transformers_weights"});
  write("config.json", R"({"transformers_weights": "../model.safetensors"})");
  require_file_error(load, {"config.json", "not inside the folder"});
}

TEST_CASE("JSON past a limit is refused before it is parsed", "[state][pretrained]") {
  nn::Embedding model(2, 2);
  shard(model);
  std::string many = R"({"transformers_weights":[)";
  for (int i = 0; i < 1'000'000; ++i) {
    many += "{},";
  }
  many += "{}]}";
  const std::string deep = R"({"transformers_weights":)" + std::string(100'000, '[');
  for (const std::string name :
       {"model.safetensors", "model.safetensors.index.json", "config.json"}) {
    const SharedFolder folder;
    for (const auto& [text, words] :
         {std::pair(many, "more than 2000000 values"), std::pair(deep, "more than 64 deep")}) {
      on_rank_0([&] {
        write_file(folder / name, name.ends_with(".json") ? text : safetensors_file(text, ""));
      });
      require_file_error([&] { load_pretrained(folder.path(), model); }, {name, words});
    }
  }
}

TEST_CASE("an export holds about one unit", "[state][pretrained]") {
  const SharedFolder folder;
  Stack model(8, 128);
  shard_children(model);
  const Stats cost = cost_of([&] { save_pretrained(folder / "a", model); });
  const std::int64_t unit_bytes = std::int64_t{129} * 128 * 4;
  REQUIRE(cost.peak_live_bytes - cost.live_bytes <= unit_bytes * 11 / 10);
}

TEST_CASE("pieces that are cut along any dimension are put together", "[state][pretrained]") {
  const SharedFolder folder;
  const Tensor weight = torch::arange(35.0).view({7, 5});
  nn::Embedding model(7, 5);
  shard(model);
  on_rank_0([&] {
    write_box(folder / "a.safetensors", weight.slice(0, 0, 3), "[0,0]");
    write_box(folder / "b.safetensors", weight.slice(0, 3).slice(1, 0, 2), "[3,0]");
    write_box(folder / "c.safetensors", weight.slice(0, 3).slice(1, 2), "[3,2]");
    write_box(folder / "d.safetensors", weight.slice(0, 7), "[7,0]");
  });
  load_checkpoint(folder.path(), model);
  REQUIRE(full_state_dict(model)["weight"].cpu().equal(weight));

  const auto load = [&] { load_pretrained(folder.path(), model); };
  on_rank_0([&] { write_box(folder / "stale.safetensors", weight.slice(0, 2, 3), "[2,0]"); });
  require_file_error(load, {"'weight'", "both 'a.safetensors' and 'stale.safetensors'"});
  on_rank_0([&] {
    fs::remove(folder / "stale.safetensors");
    fs::remove(folder / "b.safetensors");
  });
  require_file_error(load, {"'weight'", "a piece is missing"});
}

TEST_CASE("files that are not one whole model are refused", "[state][pretrained]") {
  const SharedFolder folder;
  Stack model(3);
  Stack other(3);
  shard(model);
  shard(other);
  save_pretrained(folder / "a", model, {.max_file_bytes = 200});
  save_pretrained(folder / "b", other, {.max_file_bytes = 200});
  save_checkpoint(folder / "c", model);
  if (ranks() > 1) {
    require_file_error([&] { load_pretrained(folder / (rank() == 0 ? "a" : "b"), model); },
                       {"the same checkpoint"});
  }
  require_file_error([&] { load_pretrained(folder / "c/rank-00000.safetensors", model); },
                     {"Pass its folder"});
  on_rank_0([&] {
    fs::remove(folder / "a/model.safetensors.index.json");
    fs::remove(folder / "a/model-00002-of-00003.safetensors");
  });
  require_file_error([&] { load_pretrained(folder / "a", model, {.strict = false}); },
                     {"model-00002-of-00003.safetensors' is missing"});

  // As in transformers, a single file comes before an index.
  save_pretrained(folder / "a", model);
  on_rank_0([&] { fs::copy(folder / "a/model.safetensors", folder / "b"); });
  load_pretrained(folder / "b", other);
  require_same(full_state_dict(other), full_state_dict(model));
}

TEST_CASE("a bad index or file is named", "[state][pretrained]") {
  const SharedFolder folder;
  nn::Embedding model(2, 2);
  shard(model);
  on_rank_0([&] {
    fs::create_directory(folder / "in");
    write_box(folder / "outside.safetensors", torch::ones({2, 2}));
    fs::create_symlink("../outside.safetensors", folder / "in/link.safetensors");
  });
  const auto load = [&] { load_pretrained(folder / "in", model); };
  const auto point_at = [&](const std::string& name, const std::string& file) {
    on_rank_0([&] {
      write_file(folder / "in/model.safetensors.index.json",
                 c10::str(R"({"weight_map":{")", name, R"(":")", file, R"("}})"));
    });
  };
  point_at("weight", "link.safetensors");  // As in Hugging Face's cache.
  load();
  REQUIRE(full_state_dict(model)["weight"].sum().item<double>() == 4);
  for (const std::string& file :
       {std::string("../outside.safetensors"), (folder / "outside.safetensors").string()}) {
    point_at("weight", file);
    require_file_error(load, {"index.json", "tensor 'weight'", "not inside the folder"});
  }
  point_at("bias", "link.safetensors");
  require_file_error(load, {"link.safetensors' lacks tensor 'bias'"});
  point_at("weight", "x.safetensors");
  require_file_error(load, {"x.safetensors' is missing", "'weight'"});

  const auto reject = [&](const std::string& bytes, const std::string& phrase) {
    on_rank_0([&] { write_file(folder / "in/x.safetensors", bytes); });
    require_file_error(load, {"x.safetensors", phrase});
  };
  const auto with = [](const std::string& from, const std::string& to) {
    return safetensors_file(
        replaced(R"({"weight":{"dtype":"F32","shape":[2,2],"data_offsets":[0,16]}})", from, to),
        std::string(16, '\0'));
  };
  reject("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer");
  reject(with("F32", "F4"), "tensor 'weight': the dtype 'F4'");
  reject(with("[2,2]", "[2,-2]"), "tensor 'weight': expected 0 or more");
  reject(with("[2,2]", "[2,2.5]"), "tensor 'weight': expected an integer");
  reject(with("[2,2]", "[4611686018427387905,4]"), "too large");
  reject(with("[0,16]", "[0,12]"), "data_offsets");
  reject(with("[0,16]", "[9223372036854775791,9223372036854775807]"), "expected 0");
  reject(with("[0,16]", "[18446744073709551600,0]"), "below 2^63");
}

}  // namespace
}  // namespace fsdp::test
