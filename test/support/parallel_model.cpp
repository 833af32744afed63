#include "support/parallel_model.h"

namespace fsdp::test {

std::vector<Arrangement> all_arrangements() {
  std::vector<Arrangement> all;
  for (int tensor = 1; tensor <= ranks(); ++tensor) {
    for (int expert = 1; expert <= ranks(); ++expert) {
      if (ranks() % (tensor * expert) != 0 || (tensor * expert == 1 && ranks() > 1)) {
        continue;
      }
      const DeviceMesh mesh({{"data"}, {"expert", expert}, {"tensor", tensor}}, world());
      const std::string name = fmt::format("{} experts by {} tensor", expert, tensor);
      all.push_back({mesh, {}, name});
      if (mesh["data"].size() % 2 == 0) {
        all.push_back({mesh, {.mesh = {.replicate = 2}}, name + ", twice"});
      }
    }
  }
  return all;
}

std::vector<Arrangement> some_arrangements() {
  const int some = ranks() % 2 == 0 ? 2 : ranks();
  const auto of = [](int expert, int tensor) {
    return Arrangement{DeviceMesh({{"data"}, {"expert", expert}, {"tensor", tensor}}, world()),
                       {},
                       fmt::format("{} experts by {} tensor", expert, tensor)};
  };
  std::vector<Arrangement> chosen{of(some, 1), of(1, some)};
  if (ranks() % 4 == 0) {
    chosen.push_back(of(2, 2));
  }
  if (ranks() % 8 == 0) {
    chosen.back().options.mesh.replicate = 2;
  }
  return chosen;
}

ParallelModel::ParallelModel(const DeviceMesh* mesh)
    : norm(register_module("norm", nn::LayerNorm(nn::LayerNormOptions({kWidth})))),
      up(mesh != nullptr ? nn::AnyModule(ColumnParallelLinear(nn::LinearOptions(kWidth, kHidden),
                                                              (*mesh)["tensor"]))
                         : nn::AnyModule(nn::Linear(kWidth, kHidden))),
      down(mesh != nullptr ? nn::AnyModule(RowParallelLinear(nn::LinearOptions(kHidden, kWidth),
                                                             (*mesh)["tensor"]))
                           : nn::AnyModule(nn::Linear(kHidden, kWidth))),
      router(register_module("router", nn::Linear(kWidth, kExperts))),
      experts(torch::randn({kExperts, kWidth, kWidth})) {
  register_module("up", up.ptr());
  register_module("down", down.ptr());
  if (mesh != nullptr) {
    experts_mesh = (*mesh)["expert"];
    experts = register_slice(*this, "experts", experts, *experts_mesh);
  } else {
    register_parameter("experts", experts);
  }
}

Tensor ParallelModel::mlp(const Tensor& x) {
  return x + down.forward(up.forward(norm(x)).tanh());
}

Tensor ParallelModel::mix(const Tensor& x, std::int64_t open) {
  const auto [scores, choices] = router(x).narrow(1, 0, open).topk(2);
  Tensor outputs;
  if (experts_mesh) {
    const TokenDispatch dispatch(x, choices, kExperts, *experts_mesh);
    const std::vector<Tensor> tokens = dispatch.tokens().split_with_sizes(dispatch.counts());
    std::vector<Tensor> results{x.new_zeros({0, kWidth})};
    for (std::int64_t expert = 0; expert < experts.size(0); ++expert) {
      if (tokens[expert].size(0) > 0) {
        results.push_back(tokens[expert].mm(experts[expert]));
      }
    }
    outputs = dispatch.combine(torch::cat(results));
  } else {
    outputs = torch::einsum("td,tkde->tke", {x, experts.index({choices})});
  }
  return x + (outputs.tanh() * scores.softmax(1).unsqueeze(2)).sum(1);
}

Tensor ParallelModel::loss(int batch_number, int step, std::int64_t open) {
  const Tensor x = batch(batch_number, step, {3 + (batch_number % 2), kWidth});
  return mlp(mix(mlp(x), open)).square().mean();
}

}  // namespace fsdp::test
