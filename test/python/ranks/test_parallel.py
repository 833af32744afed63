"""Beside DTensor's tensor, expert and context parallelism."""

import copy

import libfsdp
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parity import DEVICE, RANK, SIZE, WIDTH, assert_close, batch, check_same, refused, take_faults
from pipeline import check_stage
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

INNER = 2 if SIZE % 2 == 0 else SIZE
COPIES = 2 if SIZE == 8 else 1
EXPERTS = 6


@pytest.fixture(scope="module")
def mesh():
    sizes = COPIES, SIZE // INNER // COPIES, INNER
    return init_device_mesh(DEVICE, sizes, mesh_dim_names=("copy", "data", "inner"))


def data_part(mesh):
    return mesh["copy", "data"] if COPIES > 1 else mesh["data"]


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 24)
        self.down = nn.Linear(24, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def two_blocks():
    torch.manual_seed(0)
    return nn.Sequential(Mlp(), Mlp(), nn.Linear(WIDTH, 1))


def split_columns(model, mesh, package=libfsdp, **options):
    for block in (each for each in model.modules() if isinstance(each, Mlp)):
        parallelize_module(
            block, mesh["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
        )
        package.fully_shard(block, mesh=data_part(mesh), **options)
    return package.fully_shard(model, mesh=data_part(mesh), **options)


def train(run, model, loss):
    norms = []

    def clip():
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05, foreach=True))

    run.train(model, loss=lambda step: run.mean(lambda rank: loss(rank, step)), before_step=clip)
    return model, norms


def by_columns(parameter):
    return Shard(-1) if parameter.shape == (WIDTH, 24) else None


@pytest.mark.parametrize("placement_of", [None, by_columns])
def test_tensor_parallelism_on_a_mesh(mesh, placement_of):
    def program(run):
        model = two_blocks()
        if run.sharded:
            split_columns(model, mesh, shard_placement_fn=placement_of)
        return train(
            run, model, lambda rank, step: model(batch(rank // INNER, step)).square().mean()
        )

    check_same(program)


def test_a_penalty_on_parameters_and_a_tie_across_units_on_a_mesh(mesh):
    def program(run):
        model = two_blocks()
        for block in model[:2] if run.sharded else ():
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["inner"], plan)
        model[1].up.weight = model[0].up.weight
        for module in (model[0], model[1], model) if run.sharded else ():
            libfsdp.fully_shard(module, mesh=data_part(mesh))
        assert model[1].up.weight is model[0].up.weight

        def loss(rank, step):
            penalty = sum(each.square().sum() for each in model.parameters())
            return model(batch(rank // INNER, step)).square().mean() + 0.1 * penalty

        return train(run, model, loss)

    check_same(program)


def test_a_norm_under_sequence_parallelism_and_recomputation_on_a_mesh(mesh):
    def program(run):
        block = Mlp()
        model = nn.Sequential(checkpoint_wrapper(block))
        if run.sharded:
            plan = {
                "norm": SequenceParallel(sequence_dim=0),
                "up": ColwiseParallel(input_layouts=Shard(0)),
                "down": RowwiseParallel(output_layouts=Shard(0)),
            }
            parallelize_module(block, mesh["inner"], plan)
            libfsdp.fully_shard(model, mesh=data_part(mesh))

        def loss(rank, step):
            rows = torch.cat([batch(rank // INNER, step + each) for each in range(INNER)])
            own = rows.chunk(INNER)[rank % INNER]
            return model(own).square().sum() * (1 if run.sharded else INNER)

        train(run, model, loss)
        return list(model.parameters())

    check_same(program)


class Experts(nn.Module):
    """As in torchtitan, the weights are a DTensor, and the forward takes its local tensor."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH))

    def forward(self, x, choices):
        if not isinstance(self.weight, DTensor):
            return torch.einsum("td,tde->te", x, self.weight[choices])
        group, own = self.weight.device_mesh.get_group(), self.weight.to_local()
        order = choices.argsort(stable=True)
        sent = (choices // len(own)).bincount(minlength=INNER)
        received = collectives.all_to_all_single(sent, None, None, group).tolist()
        sizes = received, sent.tolist()
        numbers = collectives.all_to_all_single(choices[order], *sizes, group) % len(own)
        tokens = collectives.all_to_all_single_autograd(x[order], *sizes, group)
        outputs = torch.einsum("td,tde->te", tokens, own[numbers])
        return collectives.all_to_all_single_autograd(outputs, *sizes[::-1], group)[order.argsort()]


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = Experts()

    def forward(self, x, step):
        odds, choices = self.router(x)[:, : EXPERTS if step else 2].softmax(1).max(1)
        return self.experts(x * odds[:, None], choices).tanh()


@pytest.mark.parametrize("on_meta", [False, True])
def test_expert_parallelism_on_a_mesh(mesh, on_meta):
    def program(run):
        model = Mixture()
        if run.sharded:
            weights = copy.deepcopy(model.state_dict())
            experts = model.to("meta" if on_meta else DEVICE).experts
            experts.weight = nn.Parameter(
                distribute_tensor(experts.weight, mesh["inner"], [Shard(0)])
            )
            libfsdp.fully_shard(experts, mesh=data_part(mesh))
            if on_meta:
                experts.set_gradient_divide_factor(SIZE)
            libfsdp.fully_shard(model, mesh=mesh._flatten("all"))
            if on_meta:
                model.to_empty(device=DEVICE).load_state_dict(weights)
            else:
                with refused("Experts is sliced.*set_gradient_divide_factor"):
                    model(batch(RANK), 0)
                experts.set_gradient_divide_factor(SIZE)
        return train(run, model, lambda rank, step: model(batch(rank, step), step).square().mean())

    check_same(program)


@pytest.mark.skipif(not hasattr(fsdp, "DataParallelMeshDims"), reason="this torch has none")
def test_dp_mesh_dims_on_a_mesh(mesh):
    def program(run):
        model = nn.Sequential(nn.Linear(WIDTH, 24), nn.Tanh())
        if not run.sharded:
            return train(run, model, lambda rank, step: model(batch(rank // INNER, step)).sum())
        for name, parameter in list(model[0].named_parameters()):
            placed = distribute_tensor(parameter, mesh, [Replicate(), Replicate(), Shard(0)])
            setattr(model[0], name, nn.Parameter(placed))
        dims = fsdp.DataParallelMeshDims(shard="data", replicate="copy")
        libfsdp.fully_shard(model, mesh=mesh, dp_mesh_dims=dims)

        def loss(rank, step):
            x = DTensor.from_local(
                batch(rank // INNER, step), mesh, [Shard(0), Shard(0), Replicate()]
            )
            return model(x).to_local().sum()

        return train(run, model, loss)

    check_same(program)


def test_a_flattened_data_and_context_mesh(mesh):
    def program(run):
        model = two_blocks()
        if run.sharded:
            libfsdp.fully_shard(model, mesh=mesh["copy", "data", "inner"]._flatten("data_context"))

        def loss(rank, step):
            text = [batch(rank // INNER, step + each) for each in range(INNER)]
            queries = model(text[rank % INNER])
            if run.sharded:
                keys = DTensor.from_local(queries, mesh["inner"], [Shard(0)]).full_tensor(
                    grad_placements=[Partial()]
                )
            else:
                keys = model(torch.cat(text))
            return ((queries @ keys.T).softmax(1) @ keys).square().mean()

        return train(run, model, loss)

    check_same(program)


@pytest.mark.parametrize("placement_of", [None, by_columns])
def test_checkpoints_go_between_fsdp2_and_any_mesh(mesh, folder, placement_of):
    def job(model):
        return model, torch.optim.AdamW(model.parameters(), 0.05)

    def step(model, optimizer, number):
        optimizer.zero_grad()
        model(batch(0, number)).square().mean().backward()
        optimizer.step()

    def move(source, target, name):
        saved = dict(enumerate(get_state_dict(*source)))
        dcp.async_save(saved, checkpoint_id=folder / name, process_group=on_cpu).result()
        state = dict(enumerate(get_state_dict(*target)))
        dcp.load(state, checkpoint_id=folder / name)
        set_state_dict(*target, model_state_dict=state[0], optim_state_dict=state[1])

    on_cpu = dist.new_group(backend="gloo")
    plain, rows = job(two_blocks()), job(libfsdp.fully_shard(two_blocks()))
    theirs = job(split_columns(two_blocks(), mesh, fsdp, shard_placement_fn=placement_of))
    ours = job(split_columns(two_blocks(), mesh, shard_placement_fn=placement_of))
    for own, other in zip(ours[0].parameters(), theirs[0].parameters(), strict=True):
        assert own.placements == other.placements
        assert own.device_mesh.mesh.tolist() == other.device_mesh.mesh.tolist()
        assert_close(own.to_local(), other.to_local(), 0)
    assert take_faults() == []
    step(*theirs, 0)
    take_faults()  # FSDP2's order of streams is not ours to test.
    move(theirs, ours, "theirs")
    step(*ours, 1)
    move(ours, rows, "ours")
    step(*rows, 2)
    libfsdp.save_checkpoint(folder / "rows", *rows)
    libfsdp.load_checkpoint(folder / "rows", *ours)
    step(*ours, 3)
    for number in range(4):
        step(*plain, number)

    libfsdp.load_state_dict(ours[0], libfsdp.sharded_state_dict(ours[0]))
    torch.save(ours[0].state_dict(), folder / f"whole-{RANK}.pt")
    assert_close(torch.load(folder / f"whole-{RANK}.pt"), plain[0].state_dict())
    assert_close(
        {k: v.full_tensor() for k, v in ours[0].state_dict().items()}, plain[0].state_dict()
    )


@pytest.mark.cpu
def test_pipeline_stages_with_tensor_parallelism_on_a_mesh():
    stages = 2 if SIZE % 4 == 0 else 1
    names = "stage", "copy", "data", "inner"
    mesh = init_device_mesh(
        DEVICE, (stages, 1, SIZE // stages // INNER, INNER), mesh_dim_names=names
    )
    plain, index = two_blocks()[:stages], mesh["stage"].get_local_rank()
    check_stage(split_columns(two_blocks()[index : index + 1], mesh), plain, mesh)


def test_what_does_not_fit_a_mesh_is_refused_by_its_axis(mesh):
    def layer_with(weight):
        layer = nn.Linear(WIDTH, len(weight))
        nn.init.ones_(layer.bias)
        layer.weight = nn.Parameter(weight)
        return layer

    inner, data = mesh["inner"], data_part(mesh)
    uneven = layer_with(distribute_tensor(torch.ones(7, WIDTH), inner, [Shard(0)]))
    with refused("'weight' of Linear.*split evenly.*along 'inner'"):
        libfsdp.fully_shard(uneven, mesh=data)
    with refused("placement Partial.*along 'inner'"):
        libfsdp.fully_shard(
            layer_with(DTensor.from_local(torch.ones(6, 6), inner, [Partial()])), mesh=data
        )

    layer = layer_with(distribute_tensor(torch.ones(WIDTH, WIDTH), inner, [Shard(1)]))
    weight = layer.weight
    with refused("along 'inner'.*shares no axis"):
        libfsdp.fully_shard(layer, mesh=inner)
    with refused("mesh must be a DeviceMesh"):
        libfsdp.fully_shard(layer)
    with refused("along dim 5"):
        libfsdp.fully_shard(
            layer, mesh=data, shard_placement_fn=lambda p: Shard(5) if p.dim() == 1 else None
        )
    elsewhere = libfsdp.wrap.custom(lambda _: {"mesh": libfsdp.Mesh(shard=1)})
    with refused("give module '0' its mesh in a call of its own"):
        libfsdp.fully_shard(nn.Sequential(layer), mesh=data, auto_wrap=elsewhere)
    nn.init.constant_(layer.bias, RANK)
    with refused("'bias' of Linear is no DTensor, but differs"):
        libfsdp.fully_shard(layer, mesh=data)
    assert layer.weight is weight
    nn.init.ones_(layer.bias)
    with refused("DTensor parameters can't be copied"):
        copy.deepcopy(libfsdp.fully_shard(layer, mesh=data))


@pytest.mark.skipif(SIZE % 4, reason="it takes a mesh of 2 x 2")
def test_a_hybrid_mesh_after_a_group_that_only_some_ranks_are_in():
    dist.new_group([0, 1])
    libfsdp._meshes._distribution_on.cache_clear()
    model = libfsdp.fully_shard(two_blocks(), mesh=libfsdp.Mesh(shard=2))
    assert model[2].weight.device_mesh.shape == (SIZE // 2, 2)
