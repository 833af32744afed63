#include <c10/util/env.h>

#include "comm/transport/transport.h"

namespace fsdp::detail {
namespace {

class DryBackend final : public c10d::Backend {
  using Work = c10::intrusive_ptr<c10d::Work>;

 public:
  DryBackend(std::string name, int rank, int size)
      : c10d::Backend(rank, size), name_(std::move(name)) {}

  // NOLINTNEXTLINE(readability-const-return-type): as the base has it.
  [[nodiscard]] const std::string getBackendName() const override { return name_; }

  Work allreduce(Tensors& /*tensors*/, const c10d::AllreduceOptions& /*options*/) override {
    return {};
  }

 private:
  std::string name_;
};

class DryTransport final : public Transport {
 public:
  explicit DryTransport(const Backend& backend)
      : Transport(backend),
        real_(c10::utils::get_env("FSDP_STOCK_COLLECTIVES") == "1"
                  ? stock_transport(backend)
                  : make_transport(backend, at::kCPU)) {}

  [[nodiscard]] bool is_local() const override { return real_->is_local(); }
  [[nodiscard]] std::int64_t scratch_bytes(std::int64_t piece_bytes) const override {
    return real_->scratch_bytes(piece_bytes);
  }

 protected:
  Pending start_all_gather(Tensors /*full*/, Tensors /*pieces*/) override { return {}; }
  Pending start_reduce_scatter(Tensors /*pieces*/, Tensors /*full*/,
                               const at::Tensor& /*scratch*/) override {
    return {};
  }

 private:
  std::shared_ptr<Transport> real_;
};

}  // namespace

std::shared_ptr<Transport> dry_transport(const std::string& backend, int rank, int size) {
  return std::make_shared<DryTransport>(
      c10::make_intrusive<DryBackend>(size == 1 ? "none" : backend, rank, size));
}

}  // namespace fsdp::detail
