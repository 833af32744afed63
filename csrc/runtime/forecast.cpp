#include "runtime/forecast.h"

#include <algorithm>
#include <array>
#include <list>
#include <map>
#include <ranges>

#include "runtime/pool.h"
#include "schedule/scheduler.h"

namespace fsdp::detail {
namespace {

// The first has no route, and the pool settles in the next two.
constexpr int kForecastSteps = 3;

using Moment = Forecast::Moment;

struct Block {
  Block(Accounts& accounts, const Request& request) : booked(accounts, request) {}
  Booking& booking() { return booked; }

  Booking booked;
};

using Loan = std::shared_ptr<Block>;

// What `Gatherer` and `Reducer` would ask of `Memory`.
class DryRun {
 public:
  explicit DryRun(const Forecast& forecast) : forecast_(&forecast) {
    for (const Forecast::Member& member : forecast.units) {
      const State& state = states_.emplace_back(State{
          &member,
          make_forms(member.parameters, member.options.precision, member.options.mesh.shards, 0)});
      scheduler_.residency().add(static_cast<UnitId>(states_.size() - 1),
                                 {.bytes = state.forms.gathered.layout().full_bytes(),
                                  .reshard_after_forward = member.options.reshard_after_forward});
    }
    scheduler_.residency().set_budget(forecast.resident_budget);
    book_what_stays();
  }

  void step() {
    std::map<std::pair<UnitId, std::size_t>, int> uses;
    for (const Moment& moment : forecast_->forward) {
      State& state = states_[moment.unit];
      if (moment.kind != Moment::Kind::Leave && !state.held) {
        require({.need = Need::Forward, .unit = moment.unit});
      }
      if (moment.kind == Moment::Kind::Enter || moment.kind == Moment::Kind::Leave) {
        state.held = moment.kind == Moment::Kind::Enter ? state.copy : nullptr;
      } else if (state.member->trains[moment.index]) {
        state.awaited += uses[{moment.unit, moment.index}]++ == 0 ? 1 : 0;
      }
    }
    for (const Moment& moment : std::views::reverse(forecast_->forward)) {
      if (moment.kind == Moment::Kind::Use) {
        require({.need = Need::Backward, .unit = moment.unit});
      }
      const auto left = uses.find({moment.unit, moment.index});
      if (moment.kind >= Moment::Kind::Use && left != uses.end() && --left->second == 0) {
        take_gradient(moment.unit);
      }
    }
    end_backward();
  }

  [[nodiscard]] MemoryUse peaks() const {
    MemoryUse use = accounts_.report().peak;
    use.optimizer = optimizer_;
    use.total += optimizer_;
    use.offloaded += offloaded_optimizer_;
    return use;
  }

 private:
  struct State {
    const Forecast::Member* member;
    Forms forms;
    Loan copy{};
    Loan held{};
    Loan part{};
    Loan inbox{};
    int awaited = 0;

    [[nodiscard]] bool trains_whole() const {
      for (std::size_t i = 0; i < member->trains.size(); ++i) {
        if (!member->trains[i] && !member->parameters[i].replicated) {
          return false;
        }
      }
      return true;
    }

    [[nodiscard]] std::int64_t trained_bytes(int rank, bool replicated) const {
      std::int64_t bytes = 0;
      for (std::size_t i = 0; i < member->trains.size(); ++i) {
        const Outline& parameter = member->parameters[i];
        const Layout& layout = forms.stored.layout();
        if (member->trains[i] && parameter.replicated == replicated) {
          bytes += replicated
                       ? parameter.whole_bytes()
                       : layout.rows(i, rank % layout.ranks()).count * parameter.extent().row_bytes;
        }
      }
      return bytes;
    }
  };

  struct Flight {
    const State* state;
    int stages;
    Loan inbox;
    Loan scratch;
    Loan landing{};
  };

  [[nodiscard]] int fullest_rank() const {
    const MeshShape& mesh = forecast_->units.front().options.mesh;
    std::vector<std::int64_t> bytes(static_cast<std::size_t>(mesh.copies) * mesh.shards);
    for (std::size_t rank = 0; rank < bytes.size(); ++rank) {
      for (const State& state : states_) {
        bytes[rank] += state.trained_bytes(static_cast<int>(rank), /*replicated=*/false);
      }
    }
    return static_cast<int>(std::ranges::max_element(bytes) - bytes.begin());
  }

  void book_what_stays() {
    const int rank = fullest_rank();
    for (const State& state : states_) {
      const Place place = state.member->options.place;
      const std::int64_t flat = state.forms.stored.layout().shard_bytes();
      const std::int64_t rows = state.trained_bytes(rank, /*replicated=*/false);
      const std::int64_t whole = state.trained_bytes(rank, /*replicated=*/true);
      kept_.emplace_back(accounts_, Request{flat, Use::Shards, place});
      kept_.emplace_back(accounts_,
                         Request{state.trains_whole() ? flat : rows, Use::Gradients, place});
      kept_.emplace_back(accounts_, Request{whole, Use::Gradients});
      for (const Outline& parameter : state.member->parameters) {
        kept_.emplace_back(
            accounts_, Request{parameter.replicated ? parameter.whole_bytes() : 0, Use::Shards});
      }
      optimizer_ += forecast_->optimizer_states * (rows + whole);
      offloaded_optimizer_ += place == Place::Device ? 0 : forecast_->optimizer_states * rows;
    }
  }

  Loan borrow(const Request& request) {
    std::unique_ptr<Block> block = pool_.take(request);
    if (!block) {
      block = std::make_unique<Block>(accounts_, request);
    }
    return {block.release(), [this](Block* idle) { pool_.put(std::unique_ptr<Block>(idle)); }};
  }

  void vote(std::optional<Event> want) {
    scheduler_.tally(std::array{scheduler_.ballot(want)}, {});
  }

  void require(Event event) {
    Actions actions;
    while (!scheduler_.request(event, actions)) {
      vote(event);
    }
    perform(actions);
  }

  void perform(const Actions& actions) {
    for (const Action action : actions) {
      State& state = states_[action.unit];
      const UnitOptions& options = state.member->options;
      const std::int64_t bytes = state.forms.gathered.layout().full_bytes();
      if (action.kind == Action::Kind::Gather) {
        const bool is_the_shard = options.mesh.shards == 1 && !state.forms.gathered.is_cast() &&
                                  options.place == Place::Device;
        state.copy = borrow({is_the_shard ? 0 : bytes, Use::Gathered});
      } else if (action.kind == Action::Kind::Release) {
        if (!state.part && options.mesh.shards_after_forward < options.mesh.shards) {
          state.part = borrow({bytes / options.mesh.shards_after_forward, Use::Gathered});
        }
        state.copy.reset();
      } else {
        reduce(state);
      }
    }
  }

  void take_gradient(UnitId unit) {
    State& state = states_[unit];
    if (!state.inbox) {
      state.inbox = borrow({state.forms.reduced.layout().full_bytes()});
    }
    if (--state.awaited == 0) {
      require({.need = Need::Reduce, .unit = unit});
    }
  }

  void reduce(State& state) {
    advance();
    const UnitOptions& options = state.member->options;
    const std::int64_t peers = forecast_->needs_scratch ? options.mesh.shards - 1 : 0;
    flights_.push_back(
        {.state = &state,
         .stages = 1 + (options.mesh.copies > 1 ? 1 : 0) + (options.place != Place::Device ? 1 : 0),
         .inbox = std::move(state.inbox),
         .scratch = borrow({peers * state.forms.reduced.layout().shard_bytes()})});
  }

  void advance() {
    for (auto flight = flights_.begin(); flight != flights_.end();) {
      flight->scratch.reset();
      const State& state = *flight->state;
      const Place place = state.member->options.place;
      if (--flight->stages == 1 && place != Place::Device && !state.trains_whole()) {
        flight->landing = borrow({state.forms.stored.layout().shard_bytes(), Use::Pool, place});
      }
      flight = flight->stages == 0 ? flights_.erase(flight) : std::next(flight);
    }
  }

  void end_backward() {
    Actions actions;
    scheduler_.play_out(actions);
    vote(std::nullopt);
    perform(std::exchange(actions, {}));
    while (!flights_.empty()) {
      advance();
    }
    scheduler_.residency().release_all(actions, /*end_of_backward=*/true);
    perform(actions);
    for (State& state : states_) {
      state.part.reset();
    }
  }

  const Forecast* forecast_;
  Accounts accounts_;
  Pool<Block> pool_;
  std::list<Booking> kept_;
  std::vector<State> states_;
  std::list<Flight> flights_;
  Scheduler scheduler_;
  std::int64_t optimizer_ = 0;
  std::int64_t offloaded_optimizer_ = 0;
};

}  // namespace

MemoryUse Forecast::peaks() const {
  if (units.empty()) {
    return {};
  }
  DryRun run(*this);
  for (int step = 0; step < kForecastSteps; ++step) {
    run.step();
  }
  return run.peaks();
}

}  // namespace fsdp::detail
