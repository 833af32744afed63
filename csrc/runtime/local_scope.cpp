#include <fsdp/local_scope.h>

#include "compat/thread_flag.h"

namespace fsdp {

LocalScope::LocalScope() : was_active_(is_active()) {
  compat::kInLocalScope.set(true);
}

LocalScope::~LocalScope() {
  compat::kInLocalScope.set(was_active_);
}

bool LocalScope::is_active() {
  return compat::kInLocalScope.get();
}

}  // namespace fsdp
