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

std::vector<Message> Peers::exchange_digests(const std::string& own) {
  const Message digest{static_cast<std::int64_t>(digest_of(own))};
  return reaching_peers(channel_, [&] { return channel_.exchange(digest); });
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
  const std::vector<std::string> reports = exchange(report);
  const auto first = std::ranges::find_if_not(reports, &std::string::empty);
  if (first == reports.end()) {
    return;
  }
  const auto culprit = static_cast<int>(first - reports.begin());
  if (first->front() == kUsageError) {
    fail_on<UsageError>(culprit, "{}", first->substr(1));
  }
  if (first->front() == kCheckpointError) {
    fail_on<CheckpointError>(culprit, "{}", first->substr(1));
  }
  fail_on<Error>(culprit, "{}", first->substr(1));
}

bool Peers::agree_on(const std::string& own) {
  const std::vector<Message> digests = exchange_digests(own);
  return std::ranges::count(digests, digests.front()) == size();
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
