#pragma once

#include <fsdp/clip.h>
#include <fsdp/collectives.h>
#include <fsdp/error.h>
#include <fsdp/fully_shard.h>
#include <fsdp/local_scope.h>
#include <fsdp/state_dict.h>
#include <fsdp/stats.h>
#include <fsdp/world.h>
