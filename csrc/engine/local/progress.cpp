#include "engine/local/progress.h"

#include "comm/transport/control.h"
#include "support/fail.h"

namespace fsdp::detail {

Progress::Progress(const Connection& connection) {
  ControlChannel channel(connection.control);
  try {
    watch_ = std::make_shared<Watch>(
        channel.rank(), channel.is_fake() ? 1 : channel.size(), connection.timeout,
        connection.store_host, [&](const std::string& own) { return channel.exchange_text(own); });
  } catch (const std::exception& error) {
    fail_on<CommError>(channel.rank(), "not every rank came to make the world: {}",
                       reason_of(error));
  }
}

void Progress::note(std::string_view doing, std::string_view object) {
  doing_.assign(doing).append(object.empty() ? "" : " ").append(object);
  watch_->note(step_, doing_);
}

void Progress::note_unit(const std::string& label, bool trains) {
  last_unit_ = label;
  if (trains) {
    begin_step();
  }
}

std::string Progress::describe() const {
  return doing_ + ", " + describe_step(step_);
}

std::string Progress::describe_with_unit() const {
  return last_unit_.empty() ? describe() : describe() + "; it last needed " + last_unit_;
}

}  // namespace fsdp::detail
