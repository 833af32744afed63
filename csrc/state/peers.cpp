#include "state/peers.h"

#include <algorithm>
#include <set>

#include "state/files/checksum.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

// The first letter of a report.
constexpr char kUsageError = 'u';
constexpr char kCheckpointError = 'c';
constexpr char kOtherError = 'e';

std::string report_of(char kind, const std::exception& error) {
  std::string text = kind + reason_of(error);
  std::ranges::replace(text, '\0', '?');
  return text;
}

template <typename Function>
auto reaching_peers(const ControlChannel& channel, const Function& function) {
  try {
    return function();
  } catch (const std::exception& error) {
    fail_on<CommError>(channel.rank(), "failed while saving or loading state: {}",
                       channel.explain(error));
  }
}

}  // namespace

std::vector<std::string> Peers::exchange(const std::string& own) {
  return reaching_peers(channel_, [&] { return channel_.exchange_text(own); });
}

std::vector<Message> Peers::distinct_messages(const Message& own) {
  return reaching_peers(channel_, [&] { return channel_.distinct(own); });
}

std::string Peers::from(int sender, const std::string& text) {
  return text_of(distinct_messages(rank() == sender ? message_of(text) : Message()).back());
}

void Peers::transfer(const std::vector<Transfer>& transfers) {
  reaching_peers(channel_, [&] {
    Pending pending;
    for (const Transfer& each : transfers) {
      pending.add(each.is_sent ? channel_.send(each.bytes, each.peer)
                               : channel_.receive(each.bytes, each.peer));
    }
    pending.wait();
  });
}

std::vector<int> Peers::hosts(const std::string& view) {
  return reaching_peers(channel_, [&] { return hosts_of(channel_, view); });
}

void Peers::together(const std::function<void()>& work) {
  std::string report;
  try {
    work();
  } catch (const CommError&) {
    throw;  // Nobody can be told.
  } catch (const UsageError& error) {
    report = report_of(kUsageError, error);
  } catch (const CheckpointError& error) {
    report = report_of(kCheckpointError, error);
  } catch (const std::exception& error) {
    report = report_of(kOtherError, error);
  }
  const Message failed = distinct_messages({report.empty() ? size() : rank()}).front();
  const auto culprit = static_cast<int>(failed.front());
  if (culprit == size()) {
    return;
  }
  report = from(culprit, report);
  if (report.front() == kUsageError) {
    fail_on<UsageError>(culprit, "{}", report.substr(1));
  }
  if (report.front() == kCheckpointError) {
    fail_on<CheckpointError>(culprit, "{}", report.substr(1));
  }
  fail_on<Error>(culprit, "{}", report.substr(1));
}

bool Peers::agree_on(const std::string& own) {
  return distinct_messages({static_cast<std::int64_t>(digest_of(own))}).size() == 1;
}

std::vector<std::pair<int, std::string>> Peers::distinct(const std::string& own) {
  if (agree_on(own)) {
    return {{0, own}};
  }
  const std::vector<std::string> texts = exchange(own);
  std::vector<std::pair<int, std::string>> result;
  std::set<std::string_view> seen;
  for (int other = 0; other < size(); ++other) {
    if (seen.insert(texts[other]).second) {
      result.emplace_back(other, texts[other]);
    }
  }
  return result;
}

}  // namespace fsdp::detail
