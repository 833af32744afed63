#include "module/dry_run.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <map>
#include <ranges>
#include <utility>

#include "collectives/gatherer.h"
#include "collectives/reducer.h"
#include "compat/dispatch.h"
#include "param/blocks.h"
#include "schedule/scheduler.h"

namespace fsdp::detail {
namespace {

// The first has no route, and a pool settles in the next two.
constexpr int kDryRunSteps = 3;

using Moment = DryRunSpec::Moment;

// A gradient's storage, which keeps its buffer counted.
struct StorageOver final : c10::StorageImpl {
  explicit StorageOver(std::shared_ptr<Buffer> buffer)
      : StorageImpl(use_byte_size_t(), buffer->size(), c10::DataPtr(nullptr, at::kMeta),
                    /*allocator=*/nullptr, /*resizable=*/false),
        buffer(std::move(buffer)) {}

  std::shared_ptr<Buffer> buffer;
};

// The bytes of one rank's rows of the parameters that train.
std::int64_t trained_bytes(const DryRunSpec::Member& member, const Layout& layout, int rank) {
  std::int64_t bytes = 0;
  for (std::size_t i = 0; i < member.trains.size(); ++i) {
    if (member.trains[i]) {
      bytes += layout.rows(i, member.options.mesh.shards.index_of(rank)).count *
               member.parameters[i].extent().row_bytes;
    }
  }
  return bytes;
}

int fullest_rank(const std::vector<DryRunSpec::Member>& members) {
  std::vector<std::int64_t> bytes(members.front().options.mesh.ranks());
  for (DryRunSpec::Member member : members) {
    const UnitOptions& options = member.options;
    const int shards = options.mesh.shards.size();
    for (Outline& outline : member.parameters) {
      choose_blocks(outline, shards, options.precision, options.cuts);
    }
    const Forms forms = make_forms(member.parameters, options.precision, shards, 0, options.cuts);
    for (int rank = 0; rank < std::ssize(bytes); ++rank) {
      bytes[rank] += trained_bytes(member, forms.stored.layout(), rank);
    }
  }
  return static_cast<int>(std::ranges::max_element(bytes) - bytes.begin());
}

// Stands in for the model and for autograd. All that takes memory is the engine's own code.
class DryRun {
 public:
  explicit DryRun(const DryRunSpec& spec)
      : spec_(&spec),
        rank_(fullest_rank(spec.units)),
        memory_(!traits_of_backend(spec.backend).runs_on_device) {
    scheduler_.residency().set_budget(spec.resident_budget);
    for (const DryRunSpec::Member& member : spec.units) {
      add(member);
    }
    reducer_.follow_vote(/*any_needs_more=*/false, spec.steps_in_backward);
  }

  void step() {
    for (const at::Tensor& shard : shards_) {
      shard.mutable_grad().reset();
    }
    std::map<std::pair<UnitId, std::size_t>, int> uses;
    std::map<UnitId, int> awaited;
    for (const Moment& moment : spec_->forward) {
      const Unit& unit = *units_[moment.unit];
      if (moment.kind == Moment::Kind::Leave) {
        gatherer_.let_go(unit, Gatherer::Holder::Call);
        continue;
      }
      use(unit, Need::Forward, /*holds=*/moment.kind == Moment::Kind::Enter);
      if (moment.kind != Moment::Kind::Enter && spec_->units[moment.unit].trains[moment.index]) {
        awaited[moment.unit] += uses[{moment.unit, moment.index}]++ == 0 ? 1 : 0;
      }
    }
    reducer_.begin_pass();
    for (const Moment& moment : std::views::reverse(spec_->forward)) {
      const Unit& unit = *units_[moment.unit];
      if (moment.kind == Moment::Kind::Use) {
        use(unit, Need::Backward, /*holds=*/false);
      }
      const auto left = uses.find({moment.unit, moment.index});
      if (moment.kind >= Moment::Kind::Use && left != uses.end() && --left->second == 0) {
        give_gradient(unit, moment.index);
        if (--awaited[moment.unit] == 0) {
          reduce(moment.unit);
        }
      }
    }
    end_backward();
  }

  [[nodiscard]] MemoryUse peaks() const {
    MemoryUse use = memory_.counters().report().peak;
    use.optimizer = optimizer_;
    use.total += optimizer_;
    use.offloaded += offloaded_optimizer_;
    return use;
  }

 private:
  Transport* transport(int size, int rank) {
    return transports_.emplace_back(dry_transport(spec_->backend, rank % size, size)).get();
  }

  void add(const DryRunSpec::Member& member) {
    const UnitOptions& options = member.options;
    const MeshShape& mesh = options.mesh;
    const auto along = [&](const Grid& grid) {
      return transport(grid.size(), grid.index_of(rank_));
    };
    const UnitGroups groups{
        .mesh = mesh,
        .world = transport(mesh.ranks(), rank_),
        .slices = along(mesh.slices),
        .shards = along(mesh.shards),
        .copies = along(mesh.copies),
        .holders = along(mesh.holders),
        .peers = along(mesh.peers),
        .after_forward = mesh.shards_after_forward < mesh.shards.size()
                             ? transport(mesh.shards_after_forward, mesh.shards.index_of(rank_))
                             : nullptr};
    std::vector<Parameter> parameters;
    parameters.reserve(member.parameters.size());
    for (const Outline& outline : member.parameters) {
      const bool trains = member.trains[parameters.size()];
      parameters.emplace_back(Parameter{outline}).starts_frozen = !trains;
    }
    const auto id = static_cast<UnitId>(units_.size());
    Unit& unit = *units_.emplace_back(
        std::make_unique<Unit>(id, "", std::move(parameters), groups, at::kMeta, options));
    unit.change_settings().early = spec_->steps_in_backward;
    unit.flat_shard = memory_.allocate(unit.layout().shard_bytes(), Use::Shards, unit.place());
    for (std::size_t i = 0; i < unit.size(); ++i) {
      const auto dtype = at::TensorOptions(at::kMeta).dtype(unit[i].dtype);
      unit[i].shard = WeakTensor(shards_.emplace_back(
          at::empty(unit[i].own_sizes, dtype).set_requires_grad(member.trains[i])));
    }
    scheduler_.residency().add(id, options.plan(unit.gathered().layout().full_bytes()));
    reducer_.add(unit, [&unit](std::size_t index, const std::shared_ptr<Buffer>& buffer,
                               std::int64_t offset) {
      return compat::tensor_over(c10::Storage(c10::make_intrusive<StorageOver>(buffer)), offset,
                                 unit[index].dtype, unit[index].own_sizes);
    });

    for (std::size_t i = 0; i < unit.size(); ++i) {
      const std::int64_t rows = std::max<std::int64_t>(unit[i].extent().rows, 1);
      const std::int64_t bytes =
          member.trains[i] ? spec_->state_bytes(unit[i]) / rows * unit[i].own_rows : 0;
      optimizer_ += bytes;
      offloaded_optimizer_ += unit.is_offloaded() ? bytes : 0;
    }
  }

  void use(const Unit& unit, Need need, bool holds) {
    if (!gatherer_.is_held(unit)) {
      require({.need = need, .unit = unit.id()});
    }
    gatherer_.pin(unit);
    if (holds) {
      gatherer_.hold(unit, Gatherer::Holder::Call);
    }
    gatherer_.unpin(unit);
  }

  void give_gradient(const Unit& unit, std::size_t index) {
    const at::ScalarType dtype = unit.gathered().dtype(index);
    reducer_.of(unit).take(
        index, at::empty(unit[index].sizes, at::TensorOptions(at::kMeta).dtype(dtype)), 1);
  }

  void reduce(UnitId unit) {
    reducer_.note_last_gradient();
    require({.need = Need::Reduce, .unit = unit});
    while (const auto finished = reducer_.take_finished()) {
      for (const at::Tensor& shard : finished->shards) {
        shard.mutable_grad().reset();
      }
    }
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
      const Unit& unit = *units_[action.unit];
      if (action.kind == Action::Kind::Gather) {
        gatherer_.gather(unit);
      } else if (action.kind == Action::Kind::Release) {
        gatherer_.release(unit);
      } else {
        reducer_.reduce(unit, /*is_partial=*/false,
                        [](const Message& own) { return std::vector<Message>(1, own); });
      }
    }
  }

  void end_backward() {
    Actions actions;
    scheduler_.play_out(actions);
    vote(std::nullopt);
    perform(std::exchange(actions, {}));
    reducer_.finish_all();
    reducer_.note_arrivals({reducer_.arrivals()});
    reducer_.publish();
    while (reducer_.take_finished()) {
    }
    scheduler_.residency().release_all(actions, /*end_of_backward=*/true);
    perform(actions);
    for (const auto& unit : units_) {
      gatherer_.expire(*unit);
    }
  }

  const DryRunSpec* spec_;
  int rank_;
  Memory memory_;
  Tracer tracer_{{}, 0};
  std::vector<std::shared_ptr<Transport>> transports_;
  std::vector<std::unique_ptr<Unit>> units_;
  Tensors shards_;
  Gatherer gatherer_{memory_, tracer_};
  Reducer reducer_{memory_, tracer_, [](const Unit& /*unit*/) {}};
  Scheduler scheduler_;
  std::int64_t optimizer_ = 0;
  std::int64_t offloaded_optimizer_ = 0;
};

}  // namespace

MemoryUse DryRunSpec::peaks() const {
  if (units.empty()) {
    return {};
  }
  const compat::PlainScope plain;
  DryRun run(*this);
  for (int step = 0; step < kDryRunSteps; ++step) {
    run.step();
  }
  return run.peaks();
}

}  // namespace fsdp::detail
