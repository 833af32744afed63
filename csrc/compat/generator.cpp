#include "compat/generator.h"

#include <mutex>

#include "compat/dispatch.h"

namespace fsdp::compat {

at::Tensor generator_state(const at::Generator& generator) {
  const PlainScope plain;
  const std::scoped_lock lock(at::Generator(generator).mutex());
  return generator.get_state();
}

void set_generator_state(at::Generator generator, const at::Tensor& state) {
  const PlainScope plain;
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

void jump(at::Generator generator, std::uint64_t key) {
  const std::scoped_lock lock(generator.mutex());
  if (!generator.device().is_cpu()) {
    constexpr std::uint64_t kOffsets = 0x3fff'ffff'ffff'fffc;  // Multiples of 4.
    generator.set_offset(key & kOffsets);
    return;
  }
  // A seed gives the twister only 32 bits, so the key goes into its words too. A state begins with
  // the seed, and two numbers later come the words, each in 64 bits.
  constexpr std::size_t kSecondWord = 4;
  const std::uint64_t seed = generator.current_seed();
  generator.set_current_seed(key);
  const at::Tensor state = generator.get_state();
  auto* const words = static_cast<std::uint64_t*>(state.data_ptr());
  words[0] = seed;
  words[kSecondWord] ^= key >> 32U;
  generator.set_state(state);
}

}  // namespace fsdp::compat
