#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "engine/meeting.h"
#include "state/peers.h"

namespace fsdp::detail {

/// The scope of one call to the state module: a meeting, and the ranks that take part. Without an
/// engine, for plain models, it is this process alone.
class Session {
 public:
  Session(std::shared_ptr<Engine> engine, const std::string& purpose);

  [[nodiscard]] Peers& peers() { return peers_; }
  [[nodiscard]] int rank() const { return peers_.rank(); }
  [[nodiscard]] c10::Device device() const { return engine_ ? engine_->device() : at::kCPU; }

  /// Only with an engine.
  [[nodiscard]] Meeting& meeting() { return *meeting_; }

  /// The same for another thread, whose messages don't mix with this one's.
  [[nodiscard]] Peers background_peers() const;

  /// Runs work that changes parameters, together. It ends the meeting.
  void finish_by_writing(const std::function<void()>& work);

 private:
  std::shared_ptr<Engine> engine_;
  std::optional<compat::PlainScope> plain_{std::in_place};
  std::unique_ptr<Meeting> meeting_;
  Peers peers_;
};

}  // namespace fsdp::detail
