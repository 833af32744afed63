#pragma once

// The test device's indices, streams and events, as c10 and ATen ask for them.

#include <c10/core/Stream.h>

#include "device/device.h"

namespace fsdp::sim {

int device_count();

/// The calling thread's, on that device or on its current one.
c10::Stream current_stream(c10::Device device = kType);

bool is_capturing(c10::Stream stream);

void register_runtime();

}  // namespace fsdp::sim
