#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <fsdp/deferred_init.h>

#include <algorithm>
#include <numeric>
#include <span>

#include "dispatch/trap.h"
#include "param/blocks.h"
#include "state/model_state.h"
#include "state/session.h"
#include "state/source.h"
#include "tape/tape.h"

namespace fsdp {
namespace {

void initialize_shard(detail::Session& session, const detail::Managed& managed) {
  detail::Parameter& parameter = (*managed.unit)[managed.index];
  at::Tensor whole;
  // Every rank makes it, so that its generators go on as if it had built the model.
  session.peers().together([&] {
    if (!parameter.recipe) {
      managed.unit->require_values(managed.index);
    }
    whole = parameter.recipe->make().to(session.device()).contiguous();
  });
  session.meeting().broadcast(*managed.unit->groups().peers, whole);
  managed.unit->store(managed.index, managed.unit->stored().box(managed.index).in(whole));
  parameter.note_values();
}

using Parameters = std::vector<const detail::Managed*>;

// The parameter as it was built, in the order in which its shards take it.
at::Tensor make_for_shards(const detail::Managed& managed, std::vector<std::int64_t>& sent_bytes) {
  const detail::Parameter& parameter = managed.parameter();
  const at::Tensor whole = parameter.recipe->make().to(parameter.as_built().dtype);
  detail::Tensors parts;
  for (int shard = 0; shard < std::ssize(sent_bytes); ++shard) {
    const auto box = detail::box_of(parameter, managed.unit->layout().rows(managed.index, shard));
    sent_bytes[shard] = parts.emplace_back(detail::flat_bytes(box.in(whole))).numel();
  }
  return at::cat(parts);
}

// In the first copy of the mesh, shard number k makes parameter k, and sends each its rows of that.
void initialize_one_each(detail::Session& session, std::span<const detail::Managed* const> round) {
  detail::Meeting& meeting = session.meeting();
  const detail::UnitGroups& groups = round.front()->unit->groups();
  const bool is_first_copy = groups.copies->rank() == 0;
  std::vector<std::int64_t> sent_bytes(groups.shards->size());
  std::vector<std::int64_t> received_bytes(sent_bytes.size());
  const auto own_shape = [](const detail::Managed& managed) {
    return managed.unit->stored().box(managed.index).shape_in(managed.parameter().as_built().sizes);
  };
  for (std::size_t maker = 0; maker < round.size(); ++maker) {
    received_bytes[maker] =
        c10::multiply_integers(own_shape(*round[maker])) *
        static_cast<std::int64_t>(c10::elementSize(round[maker]->parameter().as_built().dtype));
  }
  const auto bytes = at::TensorOptions(session.device()).dtype(at::kByte);
  at::Tensor sent = at::empty({0}, bytes);
  at::Tensor received;
  session.peers().together([&] {
    if (is_first_copy && groups.shards->rank() < std::ssize(round)) {
      sent = make_for_shards(*round[groups.shards->rank()], sent_bytes).to(session.device());
    }
    received = at::empty({std::reduce(received_bytes.begin(), received_bytes.end())}, bytes);
  });
  if (is_first_copy) {
    detail::Pending pending =
        meeting.start_all_to_all(*groups.shards, received, received_bytes, sent, sent_bytes);
    meeting.wait(pending);
  }
  meeting.broadcast(*groups.copies, received);
  const detail::Tensors parts = received.split_with_sizes(received_bytes);
  for (std::size_t maker = 0; maker < round.size(); ++maker) {
    const detail::Managed& managed = *round[maker];
    if (parts[maker].numel() > 0) {
      const at::Tensor rows = parts[maker].clone().view(managed.parameter().as_built().dtype);
      managed.unit->store(managed.index, rows.view(own_shape(managed)));
    }
    (*managed.unit)[managed.index].note_values();
  }
}

// Parameters of like size share a round. Ranks that were seeded differently leave all to the first.
void initialize_in_rounds(detail::Session& session, Parameters parameters, bool seeded_alike) {
  std::ranges::stable_sort(parameters, std::greater(), [](const detail::Managed* managed) {
    return managed->parameter().as_built().whole_bytes();
  });
  while (!parameters.empty()) {
    const detail::MeshShape mesh = parameters.front()->unit->groups().mesh;
    const auto others = std::ranges::stable_partition(parameters, [&](const auto* managed) {
      const detail::MeshShape& other = managed->unit->groups().mesh;
      return other.shards == mesh.shards && other.copies == mesh.copies;
    });
    const std::size_t makers = seeded_alike ? mesh.shards.size() : 1;
    for (std::span alike(parameters.begin(), others.begin()); !alike.empty();) {
      const std::size_t count = std::min(makers, alike.size());
      initialize_one_each(session, alike.first(count));
      alike = alike.subspan(count);
    }
    parameters.erase(parameters.begin(), others.begin());
  }
}

}  // namespace

DeferredInit::DeferredInit(const DeferredInitOptions& options)
    : trapped_(compat::kTrapKey),
      were_independent_(
          std::exchange(detail::Tape::appends_independent_steps(), options.independent_draws)) {
  detail::install_trap();
}

DeferredInit::~DeferredInit() {
  detail::Tape::appends_independent_steps() = were_independent_;
}

void materialize(ModuleRef module) {
  // This sees to all tensors that are in no unit.
  const detail::ModelState model =
      detail::any_model_state(*module, "materialize", detail::Intent::Load);
  Parameters in_order;
  Parameters independent;
  std::string draws;
  for (const detail::Item& item : model.items) {
    const detail::Managed* const managed = detail::find_by_storage(item.tensor);
    if (managed != nullptr && managed->parameter().lacks_values) {
      const auto& recipe = managed->parameter().recipe;
      const auto digest = recipe ? recipe->independent_draws() : std::nullopt;
      (digest ? independent : in_order).push_back(managed);
      draws += digest ? fmt::format("{:x} ", *digest) : "";
    }
  }
  detail::Session session(model.engine,
                          fmt::format("calling materialize{}\n{} parameters with independent_draws",
                                      model.description, independent.size()));
  const bool seeded_alike = session.peers().agree_on(draws);
  session.finish_by_writing([&] {
    for (const detail::Managed* const managed : in_order) {
      initialize_shard(session, *managed);
    }
    initialize_in_rounds(session, independent, seeded_alike);
    detail::Tape::settle_all();
  });
}

}  // namespace fsdp
