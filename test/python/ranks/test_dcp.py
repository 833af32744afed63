"""torch.distributed.checkpoint, beside one process and FSDP2."""

import itertools

import libfsdp
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parity import DEVICE, RANK, SIZE, Block, Net, Run, assert_close, refused, take_faults
from torch.distributed import fsdp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

SHARDED, PLAIN = Run(sharded=True), Run(sharded=False)


def build(run, seed, steps=0, **options):
    torch.manual_seed(seed)
    model = run.shard(Net(), **options)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    run.train(model, optimizer, steps=steps).zero_grad()
    return model, optimizer


def state_of(pair, **options):
    model, optimizer = get_state_dict(*pair, options=StateDictOptions(**options))
    return {"model": model, "optimizer": optimizer}


def restore(pair, state, **options):
    set_state_dict(
        *pair,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=StateDictOptions(**options),
    )


def load(pair, folder, group=None, **options):
    state = state_of(pair, **options)
    dcp.load(state, checkpoint_id=folder, process_group=group)
    restore(pair, state, **options)


def assert_goes_on_as_one_process(pair):
    expected = PLAIN.train(*build(PLAIN, 0, steps=2))
    assert_close(libfsdp.full_state_dict(SHARDED.train(*pair)), dict(expected.state_dict()))


@pytest.fixture(scope="module")
def on_cpu():
    """An asynchronous save needs a group that takes CPU tensors, and that the loop doesn't use."""
    return dist.new_group(backend="gloo")


@pytest.mark.parametrize(("offloads", "flattens"), [*itertools.product([False, True], repeat=2)])
def test_a_run_resumes_and_no_rank_gathers(folder, offloads, flattens):
    options = {"cpu_offload": offloads, "flatten_optimizer_state_dict": flattens}
    saved, loaded = build(SHARDED, 0, steps=2), build(SHARDED, 1, steps=1)
    before = libfsdp.init().stats()
    dcp.save(
        state_of(saved, **options), storage_writer=dcp.FileSystemWriter(folder, thread_count=2)
    )
    load(loaded, folder, **options)
    # With offloading, the one zero-dim parameter is gathered.
    assert offloads or libfsdp.init().stats()["all_gather_bytes"] == before["all_gather_bytes"]
    pieces = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    assert len(pieces["model.blocks.0.up.weight"].chunks) == SIZE
    assert_goes_on_as_one_process(loaded)


@pytest.mark.parametrize("stager", ["blocking", "default"])
def test_an_asynchronous_save_has_the_state_of_its_call(folder, on_cpu, stager):
    saved, loaded = build(SHARDED, 0, steps=2), build(SHARDED, 1)
    staging = DefaultStager(StagingOptions(False, False, False, False))
    options = {"async_stager": staging} if stager == "default" else {}
    pending = dcp.async_save(state_of(saved), checkpoint_id=folder, process_group=on_cpu, **options)
    SHARDED.train(*saved)
    getattr(pending, "upload_completion", pending).result()
    load(loaded, folder)
    assert_goes_on_as_one_process(loaded)


@pytest.mark.parametrize("from_rank_0", [False, True])
def test_a_whole_state_is_plain_at_once_and_loads(from_rank_0):
    saved, loaded = build(SHARDED, 0, steps=2), build(SHARDED, 1)
    state = state_of(saved, full_state_dict=True, cpu_offload=from_rank_0)
    SHARDED.train(saved[0])  # With another optimizer: as under FSDP2, `step` is no copy.
    tensors = [leaf for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor)]
    assert not any(map(libfsdp._C.is_managed, tensors))
    assert not any(isinstance(tensor, DTensor) for tensor in tensors)
    assert bool(tensors) == (RANK == 0 or not from_rank_0)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=from_rank_0)
    set_model_state_dict(loaded[0], state["model"], options=options)
    set_optimizer_state_dict(*loaded, state["optimizer"], options=options)
    assert_goes_on_as_one_process(loaded)


def test_frozen_parameters_are_left_out_and_a_load_need_not_be_strict():
    (saved, _), (loaded, _) = build(SHARDED, 0), build(SHARDED, 1)
    saved.head.requires_grad_(False)
    expected = libfsdp.full_state_dict(saved) | {
        name: t for name, t in libfsdp.full_state_dict(loaded).items() if "head" in name
    }
    state = get_model_state_dict(saved, options=StateDictOptions(ignore_frozen_params=True))
    report = set_model_state_dict(loaded, state, options=StateDictOptions(strict=False))
    assert sorted(report.missing_keys) == ["head.bias", "head.weight"]
    assert_close(libfsdp.full_state_dict(loaded), expected)


@pytest.mark.parametrize("way", ["files", "whole", "rank 0"])
def test_a_model_on_the_meta_device_is_loaded(folder, way):
    plain, _ = build(PLAIN, 0)
    with torch.device("meta"):
        model = Net()
    SHARDED.shard(model)
    assert all(p.is_meta for p in model.parameters())
    with refused("has no values yet"):
        model.load_state_dict(model.state_dict())
    if way == "files":
        dcp.save(plain.state_dict(), checkpoint_id=folder)
        dcp.load(state := get_model_state_dict(model), checkpoint_id=folder)
        set_model_state_dict(model, state)
    else:
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=way == "rank 0")
        state = dict(plain.state_dict()) if RANK == 0 or way == "whole" else {}
        set_model_state_dict(model, state, options=options)
    assert not any(p.is_meta for p in model.parameters())
    assert_close(libfsdp.full_state_dict(model), dict(plain.state_dict()))


def test_a_load_in_place_reaches_a_model_that_is_gathered(folder):
    (saved, _), (loaded, _) = build(SHARDED, 0), build(SHARDED, 1)
    dcp.save(saved.state_dict(), checkpoint_id=folder)
    with torch.no_grad():
        SHARDED.loss(loaded)
        dcp.load(loaded.state_dict(), checkpoint_id=folder)
        assert_close(SHARDED.loss(loaded), SHARDED.loss(saved))


@pytest.mark.parametrize("order", [(fsdp, libfsdp), (libfsdp, fsdp)], ids=["to us", "from us"])
def test_a_run_moves_between_fsdp2_and_us_and_to_fewer_ranks(folder, order):
    """All ranks have one batch, so that the number of ranks changes nothing."""

    def pair_on(package, group):
        torch.manual_seed(0)
        model = Net()
        model.scale = torch.nn.Parameter(model.scale.detach().view(1))  # FSDP2 needs a dimension.
        for module in model.modules() if package else ():
            if isinstance(module, Block):
                package.fully_shard(module, mesh=DeviceMesh.from_group(group, DEVICE))
        if package:
            package.fully_shard(model, mesh=DeviceMesh.from_group(group, DEVICE))
        return model, torch.optim.AdamW(model.parameters(), 0.05)

    def train(pair, times):
        for _ in range(times):
            PLAIN.train(*pair, steps=2).zero_grad()
        if isinstance(pair[0], fsdp.FSDPModule) and not isinstance(pair[0], libfsdp.FSDPModule):
            take_faults()  # FSDP2's order of streams is not ours to test.
        return pair

    dcp.save(state_of(train(pair_on(order[0], dist.group.WORLD), 1)), checkpoint_id=folder)
    fewer = dist.new_group(list(range(SIZE - 1)))
    if RANK < SIZE - 1:
        load(pair := pair_on(order[1], fewer), folder, fewer)
        found = {name: p.detach().full_tensor() for name, p in train(pair, 1)[0].named_parameters()}
        assert_close(found, dict(train(pair_on(None, None), 2)[0].state_dict()))
