#include "state/session.h"

#include <utility>

namespace fsdp::detail {

Session::Session(std::shared_ptr<Engine> engine, const std::string& purpose)
    : engine_(std::move(engine)),
      meeting_(engine_ ? std::make_unique<Meeting>(*engine_, purpose) : nullptr),
      peers_(engine_ ? meeting_->channel(kControlTag) : ControlChannel(nullptr)) {}

Peers Session::background_peers() const {
  return Peers(meeting_->channel(kBackgroundTag));
}

void Session::finish_by_writing(const std::function<void()>& work) {
  if (meeting_) {
    meeting_->release_copies();
  }
  peers_.together(work);
  meeting_.reset();
  plain_.reset();
  if (engine_) {
    engine_->pager().resume_calls();
  }
}

}  // namespace fsdp::detail
