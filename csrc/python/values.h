#pragma once

#include <fsdp/values.h>

#include "python/bindings.h"

namespace fsdp::python {

/// Throws, with the key, for a value that a checkpoint can't hold.
Values values_of(const py::dict& table);
py::dict table_of(const Values& values);

}  // namespace fsdp::python
