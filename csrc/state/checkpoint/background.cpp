#include "state/checkpoint/background.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <iostream>
#include <mutex>
#include <set>
#include <utility>

#include "state/peers.h"
#include "support/fail.h"

namespace fsdp {
namespace detail {

struct BackgroundSave {
  std::shared_future<std::exception_ptr> failure;  ///< Null if it went well.

  void finish() const {
    if (failure.get()) {
      std::rethrow_exception(failure.get());
    }
  }
};

namespace {

struct Background {
  std::mutex mutex;
  std::shared_ptr<BackgroundSave> last;
  std::set<std::shared_ptr<BackgroundSave>> unheard;
};

Background& background() {
  static auto* const instance = new Background;  // A static PendingSave may outlive a static.
  return *instance;
}

// Returns whether it was unheard until now.
bool mark_as_heard(const std::shared_ptr<BackgroundSave>& save) {
  const std::scoped_lock lock(background().mutex);
  return background().unheard.erase(save) > 0;
}

// `exit` destroys no locals, so their saves would be cut short without a word.
void finish_at_exit(int status, void* /*argument*/) {
  if (status != 0) {
    return;
  }
  const std::scoped_lock lock(background().mutex);
  try {
    for (const auto& save : background().unheard) {
      save->finish();
    }
  } catch (const std::exception& error) {
    std::cerr << std::string(error.what()) + "\n";
    std::cout.flush();
    static_cast<void>(std::fflush(nullptr));
    std::_Exit(1);
  }
}

}  // namespace

PendingSave run_in_background(std::function<void()> work) {
  static std::once_flag once;
  std::call_once(once, ::on_exit, finish_at_exit, nullptr);
  // The future keeps its function, so that lets go of the work when it is done.
  auto attempt = [work = std::move(work)]() mutable -> std::exception_ptr {
    try {
      std::exchange(work, nullptr)();
      return nullptr;
    } catch (const std::exception&) {
      return std::current_exception();
    }
  };
  const auto save = std::make_shared<BackgroundSave>();
  save->failure = std::async(std::launch::async, std::move(attempt));
  const std::scoped_lock lock(background().mutex);
  background().last = save;
  background().unheard.insert(save);
  return PendingSave(save);
}

void wait_for_background() {
  std::unique_lock lock(background().mutex);
  const std::shared_ptr<BackgroundSave> last = background().last;
  lock.unlock();
  if (last) {
    static_cast<void>(last->failure.get());
  }
}

bool has_unheard_failure() {
  wait_for_background();
  const std::scoped_lock lock(background().mutex);
  return std::ranges::any_of(background().unheard,
                             [](const auto& save) { return save->failure.get() != nullptr; });
}

void report_failed_saves(Peers& peers) {
  std::unique_lock lock(background().mutex);
  const auto saves = background().unheard;
  lock.unlock();
  peers.together([&] {
    for (const auto& save : saves) {
      try {
        mark_as_heard(save);
        save->finish();
      } catch (const CommError&) {
        throw;
      } catch (const std::exception& error) {
        fail<CheckpointError>("an earlier background save failed: {}", reason_of(error));
      }
    }
  });
}

}  // namespace detail

// NOLINTNEXTLINE(bugprone-unsafe-to-allow-exceptions): a failed save must not pass unseen.
PendingSave& PendingSave::operator=(PendingSave&& other) noexcept(false) {
  const PendingSave earlier(std::exchange(save_, std::move(other.save_)));
  return *this;
}

// NOLINTNEXTLINE(bugprone-unsafe-to-allow-exceptions): the same.
PendingSave::~PendingSave() noexcept(false) {
  const bool unwinding = std::uncaught_exceptions() > 0;
  try {
    if (save_ && detail::mark_as_heard(save_)) {
      save_->finish();
    }
  } catch (const std::exception& error) {
    if (!unwinding) {
      throw;
    }
    std::cerr << std::string(error.what()) + "\n";
  }
}

bool PendingSave::is_done() const {
  return !save_ || save_->failure.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void PendingSave::wait() {
  if (const auto save = std::move(save_)) {
    detail::mark_as_heard(save);
    save->finish();
  }
}

}  // namespace fsdp
