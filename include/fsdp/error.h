#pragma once

#include <stdexcept>

namespace fsdp {

/// The base class of libfsdp's exceptions.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The program passed an invalid argument, or did something that would not give the same result as
/// in a single process. The world stays usable.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// A file could not be read or written, or its contents are invalid. The world stays usable.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

/// Another rank died, timed out or could not be reached. The world is then unusable, and every
/// later call that communicates on it throws too.
class CommError : public Error {
 public:
  using Error::Error;
};

}  // namespace fsdp
