#include "comm/health/shared_report.h"

#include <system_error>

namespace fsdp::detail {
namespace {

std::shared_ptr<Report> map_report(const SharedFile& file) {
  return std::reinterpret_pointer_cast<Report>(file.map());
}

}  // namespace

SharedReport::SharedReport() {
  try {
    report_ = map_report(file_.emplace(SharedFile::create(sizeof(Report))));
  } catch (const std::system_error&) {
    file_.reset();
    report_ = std::make_shared<Report>();
  }
  *report_ = {};
}

std::shared_ptr<const Report> SharedReport::view_of(const std::string& locator) {
  try {
    return map_report(SharedFile::open(locator));
  } catch (const std::system_error&) {
    return nullptr;
  }
}

}  // namespace fsdp::detail
