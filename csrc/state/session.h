#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "runtime/meeting.h"
#include "state/team.h"

namespace fsdp::detail {

/// The scope of one call to the state module: a meeting, and the ranks as a team. Without an
/// engine, for plain models, it is this process alone.
class Session {
 public:
  Session(std::shared_ptr<Engine> engine, const std::string& purpose);

  [[nodiscard]] Team& team() { return team_; }
  [[nodiscard]] int rank() const { return team_.rank(); }
  [[nodiscard]] c10::Device device() const { return engine_ ? engine_->device() : at::kCPU; }

  /// Only with an engine.
  [[nodiscard]] Meeting& meeting() { return *meeting_; }

  /// A team for another thread, whose messages don't mix with this one's.
  [[nodiscard]] Team background_team() const;

  /// Runs work that changes parameters, together. It ends the meeting.
  void finish_by_writing(const std::function<void()>& work);

 private:
  std::shared_ptr<Engine> engine_;
  std::optional<compat::PlainScope> plain_{std::in_place};
  std::unique_ptr<Meeting> meeting_;
  Team team_;
};

}  // namespace fsdp::detail
