#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace fsdp::compat {

/// A `thread_local bool` that backward takes along to a device's thread, as it does grad mode.
///
/// All that travels is `at::ThreadLocalState`. Its stack of debug information must be popped in
/// order, which a profiler that steps inside one of our scopes would break. So each flag is a
/// dispatch key that no tensor has, and that can be excluded with no effect.
class ThreadFlag {
 public:
  explicit constexpr ThreadFlag(c10::DispatchKey key) : key_(key) {}

  [[nodiscard]] bool get() const { return c10::impl::tls_is_dispatch_key_excluded(key_); }
  void set(bool value) const { c10::impl::tls_set_dispatch_key_excluded(key_, value); }

 private:
  c10::DispatchKey key_;
};

inline constexpr ThreadFlag kInLocalScope(c10::DispatchKey::TESTING_ONLY_GenericWrapper);
inline constexpr ThreadFlag kActivationsAreCast(c10::DispatchKey::TESTING_ONLY_GenericMode);
inline constexpr ThreadFlag kActivationsAreAsBuilt(c10::DispatchKey::CustomRNGKeyId);

}  // namespace fsdp::compat
