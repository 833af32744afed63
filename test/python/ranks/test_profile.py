import os

import libfsdp
import pytest
import torch
from parity import Net, Run, batch, check_same, refused, sharded_net


def test_the_backend_is_the_one_chosen():
    assert libfsdp.init().backend().removesuffix("_sim") == os.environ.get("FSDP_BACKEND", "shm")


@pytest.mark.parametrize("record_shapes", [False, True])
def test_the_profiler_shows_each_unit_and_changes_nothing(record_shapes):
    names = set()

    def program(run):
        model = run.shard(Net(4))
        with torch.profiler.profile(record_shapes=record_shapes, profile_memory=True) as profile:
            run.train(model)
        names.update(event.name for event in profile.events())
        return run.train(model)

    check_same(program)
    verbs = ["gather", "wait_for_gather", "reduce", "wait_for_reduction"]
    assert names >= {f"fsdp::{verb} unit 'blocks.{i}' (Block)" for verb in verbs for i in range(4)}
    assert "fsdp::vote" in names


def test_a_raw_pointer_raises_while_shapes_are_recorded():
    model = sharded_net()
    with torch.profiler.profile(record_shapes=True):
        model(batch(0))
        for tensor in [model.first.weight, libfsdp.whole_parameter(model.first.weight).detach()]:
            with refused("read directly"):
                tensor.data_ptr()


def test_the_summary_has_the_figures_of_the_stats():
    Run(sharded=True).train(sharded_net())
    stats = libfsdp.init().stats()
    hits, misses = stats["prefetch_hits"], stats["prefetch_misses"]
    assert min(hits, misses, stats["gather_wait_seconds"], stats["vote_seconds"]) > 0
    assert f"{stats['reduction_wait_seconds']:.3f} for reductions" in libfsdp.init().summary()
    assert f"Prefetch hit {hits} of {hits + misses} times" in libfsdp.init().summary()
