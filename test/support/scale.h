#pragma once

#include <cstdlib>
#include <string>

namespace fsdp::test {

/// How many seeds a property test takes. `tools/dev soak` asks for more through FSDP_TEST_SEEDS.
inline int seeds_or(int usual) {
  const char* const asked = std::getenv("FSDP_TEST_SEEDS");  // NOLINT(concurrency-mt-unsafe)
  return asked != nullptr ? std::stoi(asked) : usual;
}

}  // namespace fsdp::test
