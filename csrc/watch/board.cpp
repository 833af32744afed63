#include "watch/board.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>

#include <filesystem>
#include <random>

namespace fsdp::detail {
namespace {

std::shared_ptr<Report> map_report(const Descriptor& file, int protection) {
  void* const memory = ::mmap(nullptr, sizeof(Report), protection, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) {
    return nullptr;
  }
  return {static_cast<Report*>(memory), [](Report* report) { ::munmap(report, sizeof(Report)); }};
}

}  // namespace

Board::Board()
    : name_(fmt::format("libfsdp-{:x}", std::random_device()())),
      file_(::memfd_create(name_.c_str(), MFD_CLOEXEC)) {
  if (file_ && ::ftruncate(file_.get(), sizeof(Report)) == 0) {
    report_ = map_report(file_, PROT_READ | PROT_WRITE);
  }
  if (!report_) {
    file_ = Descriptor();
    report_ = std::make_shared<Report>();
  }
  *report_ = {};
}

std::string Board::locator() const {
  return fmt::format("/proc/{}/fd/{} {}", ::getpid(), file_.get(), name_);
}

std::shared_ptr<const Report> Board::view_of(const std::string& path, const std::string& name) {
  // Under another numbering of processes, the path may lead to any file.
  std::error_code error;
  if (!std::filesystem::read_symlink(path, error).string().starts_with("/memfd:" + name)) {
    return nullptr;
  }
  return map_report(Descriptor(::open(path.c_str(), O_RDONLY | O_CLOEXEC)), PROT_READ);
}

}  // namespace fsdp::detail
