import copy

import libfsdp
import pytest
import torch
from libfsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from parity import (
    DEVICE,
    RANK,
    SIZE,
    WIDTH,
    Block,
    Net,
    Run,
    assert_close,
    batch,
    check_same,
    sharded_net,
    take_faults,
)
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("single_precision")
BF16 = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("policy", "tolerance"),
    [
        (fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32), 1e-6),
        (fsdp.MixedPrecisionPolicy(torch.bfloat16), 2e-2),  # The ranks' sums round differently.
    ],
)
def test_bf16_losses_follow_fsdp2s(policy, tolerance):
    def losses(fully_shard, **options):
        torch.manual_seed(0)
        model = nn.Sequential(Block(), Block(), nn.Linear(WIDTH, 1))
        for module in [model[0], model[1]]:
            fully_shard(
                module,
                mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, policy.reduce_dtype),
                **options,
            )
        fully_shard(model, mp_policy=policy, **options)
        optimizer, seen = torch.optim.AdamW(model.parameters(), 0.01), []
        for step in range(8):
            optimizer.zero_grad()
            output = model(batch(RANK, step))
            assert output.dtype == (policy.output_dtype or torch.bfloat16)
            seen.append((output.float() - 1).square().mean())
            seen[-1].backward()
            optimizer.step()
        return torch.stack(seen)

    expected = losses(fsdp.fully_shard, mesh=init_device_mesh(DEVICE, (SIZE,)))
    take_faults()  # FSDP2's order of streams is not ours to test.
    assert_close(losses(libfsdp.fully_shard), expected, tolerance)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)

    def forward(self, x, table, *, also, notes):
        notes.extend([x["inner"][0], table, also])
        return self.norm(self.linear(x["inner"][0]))

    other = forward


@pytest.mark.parametrize("method", ["__call__", "other"])
def test_exempt_inputs_arrive_as_they_are_and_statistics_stay_fp32(method):
    policy = MixedPrecisionPolicy(torch.bfloat16, exempt_inputs=("table", "also"))
    model = libfsdp.fully_shard(Rotary(), mp_policy=policy)
    libfsdp.register_fsdp_forward_method(model, "other")
    table, notes = batch(9), []
    output = getattr(model, method)({"inner": [batch(RANK)]}, table, also=table, notes=notes)
    output.square().sum().backward()
    assert notes[0].dtype == output.dtype == torch.bfloat16
    assert notes[1] is notes[2] is table
    assert model.norm.running_mean.dtype == torch.float32
    assert model.norm.running_mean.any()


class Dropping(Block):
    reentrant = None

    def forward(self, x):
        def inner(x):
            return nn.functional.dropout(Block.forward(self, x), 0.3)

        return (
            inner(x)
            if self.reentrant is None
            else checkpoint(inner, x, use_reentrant=self.reentrant)
        )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_inside_and_outside_a_bf16_unit_change_no_gradient(reentrant):
    def gradients(inside, outside):
        torch.manual_seed(RANK)
        model = nn.Sequential(Dropping(), Dropping())
        Run(sharded=True).shard(model, mp_policy=BF16, offload_policy=CPUOffloadPolicy())
        x = batch(RANK).requires_grad_()
        for block in model:
            block.reentrant = reentrant if inside else None
            x = checkpoint(block, x, use_reentrant=reentrant) if outside else block(x)
        x.float().square().sum().backward()
        return Run(sharded=True).whole(model)

    expected = gradients(inside=False, outside=False)
    assert_close(gradients(inside=True, outside=False), expected, 0)
    assert_close(gradients(inside=False, outside=True), expected, 0)


def test_state_dicts_and_copies_are_not_rounded(folder):
    torch.manual_seed(0)
    expected = Net().state_dict()
    model = sharded_net(mp_policy=BF16)
    assert libfsdp.whole_parameter(model.first.weight).dtype == torch.bfloat16
    if RANK == 0:
        torch.save(model.state_dict(), folder / "weights")
        assert_close(torch.load(folder / "weights"), expected, 0)
    libfsdp.collectives.barrier()
    twin = copy.deepcopy(model)
    assert_close(dict(libfsdp.full_state_dict(twin)), dict(expected), 0)
    assert twin(batch(0)).dtype == torch.bfloat16
    changed = {name: value * 1.0001 for name, value in expected.items()}
    model.load_state_dict(changed)
    assert_close(dict(libfsdp.full_state_dict(model)), changed, 0)


def test_initializers_and_updates_through_attributes_are_not_rounded():
    def program(run):
        model = run.shard(Net(), mp_policy=BF16)
        nn.init.trunc_normal_(model.first.weight)
        nn.init.orthogonal_(model.blocks[0].up.weight)
        model.head.weight.data += 1e-5 * torch.ones(WIDTH, requires_grad=True)
        with torch.no_grad():
            model.head.bias.copy_(0.9999 * model.head.bias)
        return model

    check_same(program, 1e-6)


def test_a_compiled_bf16_block_gives_the_eager_gradients():
    def gradients(compiles):
        model = sharded_net(mp_policy=BF16)
        for block in model.blocks if compiles else ():
            block.compile(backend="aot_eager")
        Run(sharded=True).loss(model).backward()
        return Run(sharded=True).whole(model)

    assert_close(gradients(compiles=True), gradients(compiles=False), 0)


def test_the_stock_scaler_skips_on_all_ranks_when_one_overflows_in_fp16():
    model = sharded_net(mp_policy=MixedPrecisionPolicy(torch.float16))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(DEVICE, 8.0)
    for overflows in [True, False]:
        before = libfsdp.full_tensor(model.head.bias)
        optimizer.zero_grad()
        gain = 1e6 if overflows and RANK == SIZE - 1 else 1
        scaler.scale(model(batch(RANK)).float().mean() * gain).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 4
        assert_close(libfsdp.full_tensor(model.head.bias), before - (0 if overflows else 0.1), 1e-3)
