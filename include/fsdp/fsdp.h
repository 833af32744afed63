#pragma once

// `#include <fsdp/fsdp.h>` brings in the whole library. The functions to look at first are `init`,
// `fully_shard` and `save_checkpoint`. These terms are used throughout:
//
// - A *rank* is one process of the job, and a *world* is the ranks that train together.
// - A *unit* is a set of parameters that are all-gathered together, and whose gradients are reduced
//   together. Each `fully_shard` call makes one, and an auto-wrap policy makes more.
// - A *shard* is an entry of a sharded model's `parameters()`. It reports the parameter's whole
//   shape, but stores only this rank's *rows*, which are a range of dim 0.
// - A *member tensor* is what the module's own code computes with, such as `linear->weight`. Its
//   unit is gathered whenever an operator needs its values.
// - A *plain* tensor or model is an ordinary one, which is not sharded.
//
// Where every rank must call a function, the ranks must make those calls in the same order. If they
// don't, each throws `UsageError`, as it does for an invalid argument. Any call that communicates
// throws `CommError` if another rank has died or doesn't answer in time.

#include <fsdp/activation_checkpoint.h>
#include <fsdp/annotations.h>
#include <fsdp/archive.h>
#include <fsdp/checkpoint.h>
#include <fsdp/clip.h>
#include <fsdp/codec.h>
#include <fsdp/collectives.h>
#include <fsdp/comm_hook.h>
#include <fsdp/default_comm_hooks.h>
#include <fsdp/deferred_init.h>
#include <fsdp/device_mesh.h>
#include <fsdp/differentiable.h>
#include <fsdp/ema.h>
#include <fsdp/error.h>
#include <fsdp/fixed_route.h>
#include <fsdp/full_parameters.h>
#include <fsdp/fully_shard.h>
#include <fsdp/grad_scaler.h>
#include <fsdp/hooks.h>
#include <fsdp/join.h>
#include <fsdp/load_model.h>
#include <fsdp/local_scope.h>
#include <fsdp/memory.h>
#include <fsdp/named_tensors.h>
#include <fsdp/no_sync.h>
#include <fsdp/optim.h>
#include <fsdp/optimizer_adapter.h>
#include <fsdp/optimizer_state.h>
#include <fsdp/options.h>
#include <fsdp/parallel_layers.h>
#include <fsdp/parameters.h>
#include <fsdp/plain_copy.h>
#include <fsdp/policies.h>
#include <fsdp/pretrained.h>
#include <fsdp/ranks.h>
#include <fsdp/sampler.h>
#include <fsdp/sharded_module.h>
#include <fsdp/state_dict.h>
#include <fsdp/stats.h>
#include <fsdp/step_in_backward.h>
#include <fsdp/stop_signal.h>
#include <fsdp/stream_weights.h>
#include <fsdp/values.h>
#include <fsdp/world.h>
#include <fsdp/wrap.h>
#include <fsdp/wrapper.h>
