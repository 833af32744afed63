#include <fsdp/local_scope.h>

namespace fsdp {
namespace {

thread_local int depth = 0;  // NOLINT(*-avoid-non-const-global-variables)

}  // namespace

LocalScope::LocalScope() {
  ++depth;
}

LocalScope::~LocalScope() {
  --depth;
}

bool LocalScope::is_active() {
  return depth > 0;
}

}  // namespace fsdp
