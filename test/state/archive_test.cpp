// The files of torch::save and torch::load.

#include <catch2/generators/catch_generators.hpp>

#include "support/saved.h"

namespace fsdp::test {
namespace {

using OptimizerAtRate =
    std::function<std::unique_ptr<torch::optim::Optimizer>(ModuleRef, double rate)>;

template <typename Optimizer, typename Options>
OptimizerAtRate optimizer_with(Options options) {
  return [options](ModuleRef model, double rate) mutable {
    return std::make_unique<Optimizer>(distinct_parameters(model), options.lr(rate));
  };
}

TEST_CASE("training goes from a plain program to the ranks, and back", "[archive]") {
  namespace optim = torch::optim;
  const auto make = GENERATE(optimizer_with<optim::AdamW>(optim::AdamWOptions().amsgrad(true)),
                             optimizer_with<optim::SGD>(optim::SGDOptions(1).momentum(0.9)),
                             optimizer_with<optim::Adagrad>(optim::AdagradOptions()));
  const SharedFolder folder;
  const auto plain = std::make_shared<Awkward>();
  plain->to(world().device());
  const auto plain_optimizer = make(plain, 0.01);
  const auto step = [](Awkward& model, optim::Optimizer& optimizer, int number) {
    optimizer.zero_grad();
    model.loss(0, number).backward();
    optimizer.step();
  };
  step(*plain, *plain_optimizer, 0);
  on_rank_0([&] {
    torch::save(plain, folder / "model.pt");
    torch::save(*plain_optimizer, folder / "optimizer.pt");
  });

  Awkward model(1);
  shard_children(model);
  const auto optimizer = make(model, 0.5);
  import_archive(model, folder / "model.pt");
  import_archive(*optimizer, folder / "optimizer.pt");
  require_same(full_state_dict(model), plain_state(*plain));
  step(model, *optimizer, 1);
  step(*plain, *plain_optimizer, 1);
  export_archive(model, folder / "model.pt");
  export_archive(*optimizer, folder / "optimizer.pt");
  step(model, *optimizer, 2);
  step(*plain, *plain_optimizer, 2);
  require_same(full_state_dict(model), plain_state(*plain), 1e-5);

  auto back = std::make_shared<Awkward>(2);
  back->to(world().device());
  const auto back_optimizer = make(back, 0.7);
  torch::load(back, (folder / "model.pt").string(), world().device());
  torch::load(*back_optimizer, (folder / "optimizer.pt").string(), world().device());
  step(*back, *back_optimizer, 2);
  require_same(plain_state(*back), plain_state(*plain), 1e-5);
  REQUIRE(entries_of(folder.path()) == std::vector<std::string>{"model.pt", "optimizer.pt"});
}

TEST_CASE("torch::save never writes fragments, and torch::load is right or refused", "[archive]") {
  const SharedFolder folder;
  const auto model = std::make_shared<Stack>(2);
  shard_children(model);
  torch::optim::Adam optimizer(model->parameters());
  take_step(*model, optimizer);
  const std::string file = folder / ("rank" + std::to_string(rank()));
  write_file(file, "precious");
  require_disagreement([&] { torch::save(model, file); },
                       {"'layer0.weight'", "fsdp::export_archive"});
  require_disagreement([&] { torch::save(optimizer, file); }, {"fsdp::export_archive"});
  require_disagreement([&] { torch::save(model->parameters(), file); }, {"'layer0.weight'"});
  require_disagreement(
      [&] {
        torch::serialize::OutputArchive archive;
        archive.write("list", c10::IValue(model->parameters()));
        archive.save_to(file);
      },
      {"'layer0.weight'"});

  export_archive(optimizer, folder / "optimizer.pt");
  for (const bool loaded : {false, true}) {
    if (loaded) {
      optimizer.state().clear();
      import_archive(optimizer, folder / "optimizer.pt");
    }
    require_disagreement(
        [&] {
          torch::serialize::OutputArchive archive;
          optimizer.save(archive);
          archive.save_to(file);
        },
        {"a tensor computed from parameter"});
  }
  REQUIRE((ranks() == 1 || read_file(file) == "precious"));

  require_disagreement([&] { torch::pickle_save(model->parameters()[0].grad()); },
                       {"the gradient of"});

  export_archive(model, folder / "model.pt");
  require_refusal([&] { torch::load(model, (folder / "model.pt").string()); },
                  {"fsdp::import_archive"});

  require_disagreement([&] { torch::load(optimizer, (folder / "optimizer.pt").string()); },
                       {"fsdp::import_archive"});

  check_parity(
      [&](Run& run) {
        Stack resumed(2);
        resumed.to(at::kFloat);
        run.shard_children(resumed);
        torch::optim::Adam whole_state(resumed.parameters());
        torch::serialize::InputArchive archive;
        archive.load_from(folder / "optimizer.pt", world().device());
        whole_state.load(archive);
        run.train(resumed, whole_state, 2, resumed.losses());
      },
      kSinglePrecision);
}

TEST_CASE("under replicate, torch::save on one rank writes the whole model", "[archive]") {
  const auto model = std::make_shared<Stack>(2);
  replicate(model, {.world = world()});
  const StateDict expected = full_state_dict(model);
  if (rank() == 0) {
    std::stringstream bytes;
    torch::save(model, bytes);
    auto back = std::make_shared<Stack>(2);
    torch::load(back, bytes);
    require_same(plain_state(*back), expected);
  }
}

TEST_CASE("an archive that doesn't fit is named, and changes nothing", "[archive]") {
  const SharedFolder folder;
  on_rank_0([&] {
    for (const auto& [name, model] : {std::pair("wider", std::make_shared<Stack>(2, 7)),
                                      {"deeper", std::make_shared<Stack>(3)}}) {
      model->to(world().device());
      torch::optim::Adam optimizer(model->parameters(), 0.5);
      take_step(*model, optimizer);
      torch::save(model, folder / name);
      torch::save(optimizer, folder / (std::string(name) + "-adam"));
    }
    const std::string good = read_file(folder / "wider");
    write_file(folder / "cut", good.substr(0, good.size() / 2));
    write_file(folder / "empty", "");
  });
  Stack model(2);
  shard_children(model);
  torch::optim::Adam adam(model.parameters());
  torch::optim::SGD sgd = make_sgd(model);
  take_step(model, adam);
  const StateDict before = full_state_dict(model);
  const OptimizerStateDict adam_before = full_optimizer_state_dict(model, adam);

  require_refusal([&] { import_archive(model, folder / "wider"); },
                  {"'layer0.weight'", "[7, 7]", "/wider'"});
  require_refusal([&] { import_archive(model, folder / "deeper"); },
                  {"unexpected", "'layer2.bias'"});
  require_refusal([&] { import_archive(adam, folder / "wider-adam"); },
                  {"layer0.", "[7", "/wider-adam'"});
  require_file_error([&] { import_archive(adam, folder / "deeper-adam"); }, {"different size"});
  require_file_error([&] { import_archive(sgd, folder / "wider-adam"); },
                     {"SGD with these groups"});
  require_file_error([&] { import_archive(adam, folder / "wider"); }, {"Adam with these groups"});
  for (const char* const name : {"cut", "empty", "absent", "."}) {
    require_file_error([&] { import_archive(model, folder / name); }, {(folder / name).string()});
  }
  require_file_error([&] { export_archive(model, folder / "absent/model.pt"); }, {"absent"});
  require_file_error([&] { export_archive(model, folder.path()); }, {"regular file"});
  require_same(full_state_dict(model), before);
  require_same(full_optimizer_state_dict(model, adam), adam_before);
  REQUIRE(import_archive(model, folder / "deeper", {.strict = false}).unexpected.size() == 2);
}

}  // namespace
}  // namespace fsdp::test
