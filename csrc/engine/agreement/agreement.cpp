#include "engine/agreement/agreement.h"

#include <ATen/Dispatch.h>
#include <ATen/ops/full.h>

#include <limits>
#include <utility>

#include "support/fail.h"

namespace fsdp::detail {
namespace {

c10::Scalar neutral_element(c10d::ReduceOp::RedOpType op, at::ScalarType dtype) {
  if (op == c10d::ReduceOp::SUM) {
    return 0;
  }
  const bool highest = op == c10d::ReduceOp::MIN;
  if (c10::isFloatingType(dtype)) {
    return (highest ? 1 : -1) * std::numeric_limits<double>::infinity();
  }
  return AT_DISPATCH_INTEGRAL_TYPES_AND(at::kBool, dtype, "all_reduce", [&] {
    using Limits = std::numeric_limits<scalar_t>;
    return c10::Scalar(highest ? Limits::max() : Limits::lowest());
  });
}

}  // namespace

Agreement::Agreement(Context& context, UnitRegistry& units)
    : context_(&context),
      units_(&units),
      rows_(context, units),
      coordinator_(context, units, writes_, rows_),
      join_(context, units) {}

void Agreement::refuse_while_stepping(std::string_view what) const {
  if (is_stepping_) {
    fail_on(
        context_->rank(),
        "an optimizer or a hook that runs in backward may only work element by element on its "
        "own parameter, but this one needs the other ranks for {}. Step after backward instead.",
        what.substr(0, what.find('\n')));
  }
}

void Agreement::require(const Unit& unit, Need need) {
  refuse_while_stepping(unit.label());
  Progress& progress = context_->progress();
  progress.note_unit(unit.label(), /*trains=*/need == Need::Forward);
  progress.note(need == Need::Reduce || need == Need::Scatter ? "asking the others to reduce"
                                                              : "asking the others for",
                unit.label());
  if (const auto disagreement = context_->communicate(
          [&] { return coordinator_.require({.need = need, .unit = unit.id()}); })) {
    units_->finish_reductions();
    fail_together(with_advice(*disagreement));
  }
}

Payloads Agreement::meet(const std::string& purpose, const Message& payload, MeetingKind kind) {
  // At the end of backward the host must not wait for work that it has only just queued.
  check_raw_writes(/*waits=*/kind != MeetingKind::FinishBackward);
  answer_all_reduces_before(purpose);
  while (true) {
    Coordinator::Outcome outcome = attend(purpose, payload, kind);
    if (!outcome.needs_joined_ranks) {
      ++meetings_;
      return std::move(outcome.payloads);
    }
    exchange_join_status(kind, purpose, payload);
  }
}

bool Agreement::propose(const std::string& purpose, const Message& request) {
  const bool is_unanimous = !attend(purpose, request, MeetingKind::Proposal).declined;
  meetings_ += is_unanimous ? 1 : 0;
  return is_unanimous;
}

Coordinator::Outcome Agreement::attend(const std::string& purpose, const Message& payload,
                                       MeetingKind kind) {
  refuse_while_stepping(purpose);
  context_->progress().note(std::string_view(purpose).substr(0, purpose.find('\n')));
  auto outcome = context_->communicate([&] { return coordinator_.meet(purpose, payload, kind); });
  units_->finish_reductions();
  if (outcome.disagreement) {
    fail_together(with_advice(*outcome.disagreement));
  }
  if (!outcome.declined) {
    listener_.met();
  }
  return outcome;
}

std::string Agreement::with_advice(const Disagreement& disagreement) const {
  using Kind = Disagreement::Kind;
  if (join_.is_open()) {
    return disagreement.text +
           (disagreement.kind == Kind::Writes
                ? " A rank at the end of fsdp::join has not made the same writes, or with another "
                  "learning rate."
                : "\nA rank at the end of fsdp::join answers such calls by running the step "
                  "callback, so the callback must make every such call that the loop makes.");
  }
  return disagreement.text +
         (disagreement.kind == Kind::Backwards
              ? "\nNo rank may skip a backward. For different numbers of batches, use fsdp::join."
              : "");
}

JoinStatus Agreement::wait_for_active_ranks() {
  if (attend("serving the others at the end of fsdp::join", {}, MeetingKind::Joined)
          .needs_joined_ranks) {
    join_.start_following();
  }
  return exchange_join_status(MeetingKind::Joined);
}

JoinStatus Agreement::exchange_join_status(MeetingKind kind, const std::string& purpose,
                                           const Message& payload) {
  JoinScope::Exchange exchange = join_.exchange_status(kind, purpose, payload);
  if (exchange.error) {
    fail_together(*exchange.error);
  }
  return std::move(exchange.lead);
}

void Agreement::answer_all_reduce(const JoinStatus& lead) {
  const auto op = static_cast<c10d::ReduceOp::RedOpType>(lead.reduction[0]);
  const auto dtype = static_cast<at::ScalarType>(lead.reduction[1]);
  meet(lead.purpose);
  const at::Tensor values = at::full({lead.reduction[2]}, neutral_element(op, dtype),
                                     at::TensorOptions(context_->memory().device()).dtype(dtype));
  context_->all_reduce(context_->groups().world(), values, op);
}

// An all-reduce of the active ranks may have started this rank's step callback, which has now come
// to its first meeting. Until the active ranks come to the same one, their all-reduces belong to
// their loop, and this rank answers them by itself.
void Agreement::answer_all_reduces_before(const std::string& purpose) {
  std::optional<JoinStatus> lead = join_.take_unanswered();
  while (lead && lead->kind == MeetingKind::AllReduce && lead->purpose != purpose) {
    answer_all_reduce(*lead);
    lead = wait_for_active_ranks();
  }
}

void Agreement::release_copies(Occasion occasion) {
  writes_.note_release(/*for_a_write=*/occasion == Occasion::Write);
  context_->communicate([&] {
    coordinator_.release_all(occasion == Occasion::EndOfBackward);
    context_->memory().streams().finish_uploads();
  });
  if (!coordinator_.may_hold_copies()) {
    writes_.note_no_copies();
  }
  for (const auto& [id, unit] : units_->all()) {
    units_->gatherer().expire(*unit, occasion == Occasion::Write);
  }
}

void Agreement::check_raw_writes(bool waits) {
  if (const auto unit =
          context_->communicate([&] { return units_->gatherer().take_lost_write(waits); })) {
    fail_on(context_->rank(),
            "the gathered copy of {} was changed through a raw pointer, and that write can't reach "
            "the shards. Write with an operator such as copy_, or inside an fsdp::FullParameters "
            "scope.",
            *unit);
  }
}

void Agreement::fail_together(const std::string& error) {
  listener_.failing();
  writes_.log().clear(/*all_meet=*/true);
  release_copies(Occasion::Reset);
  fail_on(context_->rank(), "{}", error);
}

}  // namespace fsdp::detail
