// The files of torch::save and torch::load.

#include <catch2/generators/catch_generators.hpp>

#include "compat/storage.h"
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

TEST_CASE("torch::save and torch::load do what they do in one process", "[archive]") {
  const bool on_one_rank = GENERATE(false, true);
  const SharedFolder folder;
  check_parity([&](Run& run) {
    const auto file = [&](const char* name) {
      return (folder / c10::str(name, run.sharded(), on_one_rank && run.sharded() ? 0 : rank()))
          .string();
    };
    const auto model = std::make_shared<Awkward>();
    model->to(at::kDouble);
    run.shard_children(model);
    torch::optim::Adam optimizer(distinct_parameters(model), 0.01);
    const auto train = [&](Awkward& trained, torch::optim::Optimizer& stepping) {
      run.train(trained, stepping, 2, [&](int r, int step) { return trained.loss(r, step); });
    };
    train(*model, optimizer);
    const Tensor weight = model->hidden->parameters()[0];
    if (!on_one_rank || rank() == 0 || !run.sharded()) {
      torch::save(model, file("model"));
      torch::save(optimizer, file("optimizer"));
      torch::save(std::vector{weight, weight.grad().t(), model->head->weight}, file("list"));
    }
    collectives::barrier(world());
    REQUIRE((!run.sharded() || compat::is_absent(weight)));

    std::vector<Tensor> list;
    torch::load(list, file("list"));
    for (const Tensor& tensor : list) {
      run.observe("a saved tensor", tensor);
    }
    auto resumed = std::make_shared<Awkward>(1);
    resumed->to(at::kDouble);
    run.shard_children(resumed);
    torch::optim::Adam resumed_optimizer(distinct_parameters(resumed), 0.01);
    torch::load(resumed, file("model"), world().device());
    torch::load(resumed_optimizer, file("optimizer"), world().device());
    for (const auto& [parameter, state] : resumed_optimizer.state()) {
      const auto& moments = dynamic_cast<torch::optim::AdamParamState&>(*state);
      REQUIRE(annotations::is_managed(moments.exp_avg()) == run.sharded());
    }
    train(*resumed, resumed_optimizer);
  });
}

// Pickling, and an optimizer's own `load`, pass by all that libfsdp defines ahead of LibTorch.
TEST_CASE("files and training are the same whatever the link order", "[archive]") {
  check_parity([](Run& run) {
    Stack model(2);
    run.shard_children(model);
    torch::optim::Adam optimizer(model.parameters());
    run.train(model, optimizer, 1, model.losses());
    const Tensor gradient = model.parameters()[0].grad();
    run.observe("a pickled gradient", torch::pickle_load(torch::pickle_save(gradient)).toTensor());

    std::stringstream bytes;
    torch::save(optimizer, bytes);
    torch::serialize::InputArchive archive;
    archive.load_from(bytes, world().device());
    optimizer.load(archive);
    run.train(model, optimizer, 2, model.losses());
  });
}

TEST_CASE("a torch::save that can't gather leaves the file as it was", "[archive]") {
  const SharedFolder folder;
  Stack model(1);
  shard(model);
  model.loss(rank(), 0).backward();
  const std::string file = folder / c10::str(rank());
  write_file(file, "precious");
  // The others can't make it again, once the gradient has changed.
  const Tensor doubled = rank() == 0 ? model.parameters()[0].grad() * 2 : Tensor();
  model.zero_grad(/*set_to_none=*/false);
  require_disagreement(
      [&] { rank() == 0 ? torch::save(doubled, file) : collectives::barrier(world()); },
      {"calling torch::save", "'layer0.weight'"});
  REQUIRE((ranks() == 1 || read_file(file) == "precious"));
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
