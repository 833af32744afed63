#pragma once

#include <memory>
#include <optional>
#include <string>

#include "comm/health/report.h"
#include "support/shared_file.h"

namespace fsdp::detail {

/// A rank's own report, in memory that the other ranks on its host can map. So they know what it
/// was doing at the moment when it died or froze.
class SharedReport {
 public:
  SharedReport();

  [[nodiscard]] Report& report() const { return *report_; }

  /// In a forked child, which goes on with a copy of its own.
  void disown() { report_ = std::make_shared<Report>(*report_); }

  /// One word for `view_of`.
  [[nodiscard]] std::string locator() const { return file_ ? file_->locator() : "none"; }

  /// Null if this process can't map it, as from another container.
  static std::shared_ptr<const Report> view_of(const std::string& locator);

 private:
  std::optional<SharedFile> file_;
  std::shared_ptr<Report> report_;
};

}  // namespace fsdp::detail
