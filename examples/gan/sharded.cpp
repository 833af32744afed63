// plain.cpp trains in one process, and sharded.cpp on any number of ranks. Compare the two.

#include <fsdp/fsdp.h>
#include <torch/torch.h>

#include <iostream>

#include "gan/images.h"
#include "gan/models.h"
#include "gan/train.h"

void gan::train(const Options& options) {
  const fsdp::World world = fsdp::init();
  const torch::Device device = world.device();
  const bool reports = world.rank() == 0;

  auto images = load_images(options.images, options.batch)
                    .map(torch::data::transforms::Stack<torch::data::TensorExample>());
  const std::size_t size = images.size().value_or(0) / options.batch * options.batch;
  const fsdp::Sampler sampler(size, {.shuffle = false});
  const auto loader = fsdp::make_data_loader(images, sampler, options.batch_among(world.size()));

  torch::manual_seed(options.seed);
  torch::nn::Sequential generator = make_generator(options.width);
  torch::nn::Sequential discriminator = make_discriminator(options.width);
  torch::nn::Sequential average = make_generator(options.width);
  const auto models = {std::pair("generator.pt", generator),
                       {"discriminator.pt", discriminator},
                       {"average.pt", average}};
  for (const auto& [file, model] : models) {
    fsdp::fully_shard(model, {.auto_wrap = fsdp::wrap::by_size(1000), .sync_batch_norm = true});
  }
  const auto adam = torch::optim::AdamOptions(5e-4).betas({0.5, 0.999});
  torch::optim::Adam generator_optimizer(generator->parameters(), adam);
  torch::optim::Adam discriminator_optimizer(discriminator->parameters(), adam);

  for (std::int64_t step = 0; step < options.steps;) {
    for (auto batch = loader->begin(); batch != loader->end() && step < options.steps; ++batch) {
      torch::Tensor noise = torch::randn({options.batch, kNoise, 1, 1});
      noise = noise.chunk(world.size())[world.rank()];
      const torch::Tensor fakes = generator->forward(noise.to(device));

      discriminator_optimizer.zero_grad();
      const torch::Tensor on_real = discriminator->forward(batch->data.to(device));
      const torch::Tensor on_fakes = discriminator->forward(fakes.detach());
      (torch::softplus(-on_real) + torch::softplus(on_fakes)).mean().backward();
      torch::nn::utils::clip_grad_norm_(discriminator->parameters(), 5.0);
      discriminator_optimizer.step();

      generator_optimizer.zero_grad();
      const torch::Tensor loss = torch::softplus(-discriminator->forward(fakes)).mean();
      loss.backward();
      generator_optimizer.step();

      const torch::NoGradGuard no_grad;
      const double weight = std::max(1 / static_cast<double>(++step), 0.02);
      torch::_foreach_lerp_(average->parameters(), generator->parameters(), weight);
      torch::_foreach_copy_(average->buffers(), generator->buffers());
      if (step % 100 == 0 || step == options.steps) {
        const auto mean = fsdp::mean_over_ranks(loss.item<double>());
        if (reports) {
          std::cout << "step " << step << ", generator's loss " << mean << '\n' << std::flush;
        }
      }
    }
  }

  for (const auto& [file, model] : models) {
    fsdp::export_archive(model, options.out / file);
  }
  average->eval();
  const torch::Tensor samples = average->forward(torch::randn({64, kNoise, 1, 1}).to(device));
  if (reports) {
    write_picture(samples, options.out / "samples.png");
  }
}
