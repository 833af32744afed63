#pragma once

#include <stdexcept>

namespace fsdp {

/// The base of everything that libfsdp throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The program asked for something that can't give one process's result. The world stays usable.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// A file could not be read or written, or is not what it should be. The world stays usable.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

/// A peer died, timed out or could not be reached. Every later call on that world throws too.
class CommError : public Error {
 public:
  using Error::Error;
};

}  // namespace fsdp
