// Which threads may use a sharded model, and the plain copies that the others get.

#include <atomic>
#include <future>
#include <mutex>

#include "device/device.h"
#include "support/saved.h"

namespace fsdp::test {
namespace {

void on_new_thread(const std::function<void()>& work) {
  std::async(std::launch::async, [&] {
    const sim::WatchHost watched;
    work();
  }).get();
}

TEST_CASE("a second thread is refused, and the first trains on", "[threads]") {
  check_parity([](Run& run) {
    Stack model(2);
    run.shard_children(model);
    run.train(model, 1, model.losses());
    const std::vector<std::function<void()>> uses{[&] { model.loss(0, 0); },
                                                  [&] {
                                                    const torch::NoGradGuard no_grad;
                                                    model.loss(0, 0);
                                                  },
                                                  [&] { model.parameters()[0].data().zero_(); },
                                                  [&] { full_state_dict(model); }};
    for (const auto& use : run.sharded() && rank() == 0 ? uses : decltype(uses)()) {
      require_refusal([&] { on_new_thread(use); }, {"second thread", "fsdp::refresh_copy"});
    }
    run.train(model, 2, model.losses());
  });
}

TEST_CASE("training moves to another thread, and back when that ends", "[threads]") {
  check_parity([](Run& run) {
    Stack model(2);
    run.shard_children(model);
    run.train(model, 1, model.losses());
    on_new_thread([&] {
      world().move_to_this_thread();
      run.train(model, 1, model.losses());
    });
    const Tensor loss = run.mean([&](int r) { return model.loss(r, 0); });
    on_new_thread([&] { loss.backward(); });
    run.train(model, 1, model.losses());
  });
}

TEST_CASE("a model that one thread only set up belongs to the first that trains it", "[threads]") {
  in_world_of(ranks(), [](const World& fresh) {
    Stack model(2);
    shard(model, {.world = fresh});
    const auto infer = [&] {
      const torch::NoGradGuard no_grad;
      model.loss(0, 0);
    };
    require_refusal([&] { on_new_thread(infer); }, {"second thread"});
    for (int epoch = 0; epoch < 2; ++epoch) {  // The second thread gets the id of the first.
      on_new_thread([&] {
        model.loss(rank(), 0).backward();
        require_refusal([&] { on_new_thread([&] { model.loss(0, 0); }); }, {"second thread"});
      });
    }
    REQUIRE_NOTHROW(full_state_dict(model));
  });
}

TEST_CASE("refresh_copy, on all ranks and on one", "[threads]") {
  Awkward model;
  shard_children(model);
  torch::optim::SGD optimizer = make_sgd(model);
  Awkward copy(5);
  const void* const memory = copy.hidden->weight.data_ptr();
  refresh_copy(copy, model);
  const StateDict first = full_state_dict(model, {.cpu_offload = true});
  require_same(plain_state(copy), first);
  REQUIRE(copy.hidden->weight.data_ptr() == memory);

  for (const int receiver : {0, ranks() - 1}) {
    model.train_steps(optimizer, 0, 1);
    refresh_copy(rank() == receiver ? std::optional<ModuleRef>(copy) : std::nullopt, model,
                 {.rank = receiver});
    const StateDict now = full_state_dict(model, {.cpu_offload = true});
    if (rank() == receiver || (rank() > 0 && rank() < ranks() - 1)) {
      require_same(plain_state(copy), rank() == receiver ? now : first);
    }
  }
}

TEST_CASE("an actor thread plays on a plain copy while the model trains", "[threads]") {
  Stack model(2);
  Stack copy(2);
  shard_children(model);
  copy.to(world().device());
  torch::optim::SGD optimizer = make_sgd(model);
  std::mutex mutex;
  std::atomic<bool> done = false;
  auto last_loss = std::async(std::launch::async, [&] {
    const torch::NoGradGuard no_grad;
    for (bool last = false;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      last = done;
      const std::scoped_lock lock(mutex);
      if (const auto loss = copy.loss(0, 0).item<double>(); last) {
        return loss;
      }
    }
  });
  for (int step = 0; step < 3; ++step) {
    take_step(model, optimizer, step);
    const std::scoped_lock lock(mutex);
    refresh_copy(copy, model);
  }
  done = true;
  REQUIRE(last_loss.get() == model.loss(0, 0).item<double>());
}

TEST_CASE("refresh_copy refuses a copy that doesn't fit, on every rank", "[threads]") {
  Stack model(2);
  shard_children(model);
  const int last = ranks() - 1;
  require_refusal([&] { refresh_copy(Stack(3), model, {.rank = last}); }, {"'layer2.weight'"});
  require_refusal([&] { refresh_copy(Stack(2, 5), model); },
                  {"'layer0.weight' is Float[5, 5] in the copy"});
  require_refusal([&] { refresh_copy(model, model); }, {"the first argument is sharded"});
  require_refusal([&] { refresh_copy(std::nullopt, model); }, {"no copy", ".rank"});
  require_refusal([&] { refresh_copy(Stack(2), model, {.rank = ranks()}); },
                  {"expected one from 0"});
}

}  // namespace
}  // namespace fsdp::test
