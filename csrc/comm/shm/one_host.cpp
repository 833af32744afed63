#include <algorithm>
#include <deque>
#include <mutex>
#include <utility>

#include "comm/shm/runner.h"
#include "comm/shm/staging.h"
#include "support/interpreter.h"

namespace fsdp::shm {
namespace {

// The collectives that this rank has posted and not completed.
class Queue final : public Runner, public std::enable_shared_from_this<Queue> {
 public:
  explicit Queue(std::unique_ptr<Ring> ring) : ring_(std::move(ring)), staging_(ring_->arena()) {}

  // A peer may yet work on what is open, so that memory must never be used again.
  ~Queue() override {
    if (!open_.empty()) {
      // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): stopping is safer than freeing it.
      static auto* const kept = new std::vector<std::deque<Open>>;
      static std::mutex mutex;
      const std::scoped_lock lock(mutex);
      kept->push_back(std::move(open_));
    }
  }
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  [[nodiscard]] Ring& ring() override { return *ring_; }

  c10::intrusive_ptr<c10d::Work> start(std::vector<Call> calls) override;

  // With all before it.
  void complete(std::int64_t number) {
    const std::scoped_lock lock(mutex_);
    while (completed_ <= number) {
      ring_->complete(completed_);
      ++completed_;
      std::vector<Staged> finished = std::move(open_.front());
      open_.pop_front();
      for (Staged& each : finished) {
        if (each.output) {
          std::copy_n(each.output.get(), length_of(each.call.output), address_of(each.call.output));
        }
        staging_.give_back(std::move(each.input));
        staging_.give_back(std::move(each.output));
      }
    }
  }

 private:
  // With copies of those tensors that lie outside the arena.
  struct Staged {
    Call call;
    Arena::Block input{};
    Arena::Block output{};
  };
  using Open = std::vector<Staged>;

  Buffers stage(Staged& staged) {
    const auto& [collective, input, output] = staged.call;
    Buffers buffers{.input = address_of(input), .output = address_of(output)};
    const bool in_place = buffers.input == buffers.output && length_of(input) == length_of(output);
    if (!ring_->arena().holds(buffers.output)) {
      staged.output = staging_.take(length_of(output));
      buffers.output = staged.output.get();
    }
    if (!ring_->arena().holds(buffers.input)) {
      if (!in_place) {
        staged.input = staging_.take(length_of(input));
      }
      buffers.input = in_place ? buffers.output : staged.input.get();
      std::copy_n(address_of(input), length_of(input), buffers.input);
    }
    return buffers;
  }

  std::int64_t post(const Collective& together, std::span<Call> calls) {
    complete(completed_ + std::ssize(open_) - Ring::kMaxOpen);
    Open open;
    open.reserve(calls.size());
    c10::SmallVector<Segment, kMaxSegments> segments;
    for (Call& call : calls) {
      const std::int64_t count = call.collective.count;
      segments.push_back({count, stage(open.emplace_back(std::move(call)))});
    }
    open_.push_back(std::move(open));
    return ring_->post(together, segments);
  }

  detail::InterpreterMutex mutex_;
  std::unique_ptr<Ring> ring_;
  Staging staging_;
  std::deque<Open> open_;
  std::int64_t completed_ = 0;
};

class QueuedWork final : public c10d::Work {
 public:
  QueuedWork(std::shared_ptr<Queue> queue, std::int64_t number)
      : queue_(std::move(queue)), number_(number) {}

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    queue_->complete(number_);
    return true;
  }

  bool isCompleted() override {
    return queue_->ring().is_posted_by_all(number_) && wait(kNoTimeout);
  }

 private:
  std::shared_ptr<Queue> queue_;
  std::int64_t number_;
};

// Small calls in a row become the segments of one collective.
c10::intrusive_ptr<c10d::Work> Queue::start(std::vector<Call> calls) {
  const std::scoped_lock lock(mutex_);
  std::int64_t number = -1;
  for (std::span left(calls); !left.empty();) {
    Collective together = left.front().collective;
    std::size_t count = 1;
    for (; count < std::min(left.size(), kMaxSegments); ++count) {
      Collective more = left[count].collective;
      const std::int64_t added = std::exchange(more.count, together.count);
      const bool is_alike = more == together;
      more.count += added;
      if (!is_alike || more.tasks_in_share(ring_->size()) > 1) {
        break;
      }
      together = more;
    }
    number = post(together, left.first(count));
    left = left.subspan(count);
  }
  return c10::make_intrusive<QueuedWork>(shared_from_this(), number);
}

}  // namespace

std::shared_ptr<Runner> run_on_one_host(std::unique_ptr<Ring> ring) {
  return std::make_shared<Queue>(std::move(ring));
}

}  // namespace fsdp::shm
