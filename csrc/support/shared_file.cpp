#include "support/shared_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <random>
#include <system_error>

namespace fsdp::detail {
namespace {

void require_call(bool succeeded, const char* what) {
  if (!succeeded) {
    throw std::system_error(errno, std::generic_category(), what);
  }
}

// A locator is a path, a colon and the file's name.
std::string path_in(const std::string& locator) {
  return locator.substr(0, locator.find(':'));
}

// Under another numbering of processes, the path may lead to any file.
std::error_code check_locator(const std::string& locator) {
  std::error_code error;
  const std::string target = std::filesystem::read_symlink(path_in(locator), error);
  const bool matches = target.starts_with("/memfd:" + locator.substr(locator.find(':') + 1));
  return error || matches ? error : std::make_error_code(std::errc::no_such_file_or_directory);
}

}  // namespace

SharedFile SharedFile::create(std::int64_t bytes) {
  rlimit limit{};  // Beyond it, `ftruncate` would end the process.
  if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_less(limit.rlim_cur, bytes)) {
    throw std::system_error(std::make_error_code(std::errc::file_too_large),
                            "ulimit -f leaves too little shared memory");
  }
  const std::string name = fmt::format("libfsdp-{:08x}", std::random_device()());
  Descriptor file(::memfd_create(name.c_str(), MFD_CLOEXEC));
  require_call(
      file && ::fchmod(file.get(), S_IRUSR | S_IWUSR) == 0 && ::ftruncate(file.get(), bytes) == 0,
      "can't make shared memory");
  std::string locator = fmt::format("/proc/{}/fd/{}:{}", ::getpid(), file.get(), name);
  return {std::move(file), std::move(locator)};
}

SharedFile SharedFile::open(const std::string& locator) {
  constexpr const char* kWhat = "can't reach another rank's memory through /proc";
  if (const std::error_code error = check_locator(locator)) {
    throw std::system_error(error, kWhat);
  }
  Descriptor file(::open(path_in(locator).c_str(), O_RDWR | O_CLOEXEC));
  require_call(static_cast<bool>(file), kWhat);
  return {std::move(file), locator};
}

std::int64_t SharedFile::size() const {
  struct stat status{};
  require_call(::fstat(file_.get(), &status) == 0, "can't measure shared memory");
  return status.st_size;
}

std::shared_ptr<char> SharedFile::map() const {
  const std::int64_t bytes = size();
  void* const memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  require_call(memory != MAP_FAILED, "can't map shared memory");
  ::madvise(memory, bytes, MADV_DONTDUMP);  // A core dump would touch every page.
  return {static_cast<char*>(memory), [bytes](char* start) { ::munmap(start, bytes); }};
}

bool SharedFile::is_abandoned(const std::string& locator) {
  const std::error_code error = check_locator(locator);
  if (error != std::errc::permission_denied) {
    return error == std::errc::no_such_file_or_directory;
  }
  // Only root may look at the files of a process that has ended and is not yet reaped.
  std::string status;
  std::getline(std::ifstream(path_in(locator).substr(0, locator.find("/fd/")) + "/stat"), status);
  return status.find(") Z ") != std::string::npos;
}

}  // namespace fsdp::detail
