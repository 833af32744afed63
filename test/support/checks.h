#pragma once

#include <functional>
#include <initializer_list>
#include <string>
#include <vector>

#include "support/world.h"

namespace fsdp::test {

/// The work must throw a UsageError that has all the phrases.
void require_refusal(const std::function<void()>& work, std::initializer_list<std::string> phrases);

/// The same, except on one rank, where there is nobody to disagree with.
void require_disagreement(const std::function<void()>& work,
                          std::initializer_list<std::string> phrases);

/// The counts for the work alone, and the bytes and peaks at its end.
Stats cost_of(const std::function<void()>& work);

/// On the CPU a steady step allocates nothing. On a GPU it keeps no idle buffer instead.
void require_steady_buffers(const Stats& step, ModuleRef model);

/// On 4 ranks: 4x1, 2x2 and 1x4.
std::vector<Mesh> all_meshes();

}  // namespace fsdp::test
