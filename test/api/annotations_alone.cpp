// Built without libfsdp's library.

#include <fsdp/annotations.h>

// This name would clash with the namespace if the header had brought in anything of c10d.
extern int c10d;

int main() try {
  torch::nn::Module module;
  const bool before = fsdp::annotations::is_managed(module);
  fsdp::annotations::set_mark(module, fsdp::annotations::kManagedModule);
  return !before && fsdp::annotations::is_managed(module) && module.buffers().empty() ? 0 : 1;
} catch (...) {
  return 1;
}
