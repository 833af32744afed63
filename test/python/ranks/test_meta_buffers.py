"""Buffers of a model that was built on the meta device."""

import copy

import libfsdp
import pytest
import torch
from parity import DEVICE, WIDTH, Net, Run, assert_close, batch, check_same, refused
from torch import nn

DTYPES = [torch.float64, torch.bfloat16, torch.complex64, torch.int64, torch.uint8, torch.bool]


class Table(nn.Module):
    def __init__(self, dtype, persistent):
        super().__init__()
        self.register_buffer("values", torch.zeros(WIDTH, dtype=dtype), persistent=persistent)
        self.register_buffer("unread", torch.zeros(WIDTH), persistent=False)
        self.register_buffer("scratch", torch.zeros(5, WIDTH), persistent=False)

    def forward(self, x):
        self.scratch[: len(self.unread) - 1] = x
        return self.scratch + self.values[None].ne(0)


class WithTable(Net):
    def __init__(self, dtype=torch.float64, *, persistent=False):
        super().__init__()
        self.table = Table(dtype, persistent)

    def forward(self, x):
        return super().forward(self.table(x))


def on_meta(*arguments, **options):
    with torch.device("meta"):
        return Run(sharded=True).shard(WithTable(*arguments, **options))


def initialized(model):
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.1)
    return model


def emptied(*arguments, **options):
    return initialized(on_meta(*arguments, **options).to_empty(device=DEVICE))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("persistent", [False, True])
def test_a_buffer_that_nothing_wrote_is_named_at_every_read(dtype, persistent):
    model = emptied(dtype, persistent=persistent)
    values = model.table.values
    for read in [
        lambda: model(batch(0)),
        lambda: model(batch(0)),
        lambda: model.forward(batch(0)),
        lambda: copy.deepcopy(model)(batch(0)),
        lambda: values.data.mul_(values),
        lambda: torch.cat([values[:2].to(torch.complex128)]),
        values.tolist,
    ]:
        with refused("buffer 'table.values' of .*WithTable is read, but nothing has written it"):
            read()


def test_a_buffer_is_named_however_it_was_emptied():
    model = initialized(on_meta())
    model.table.scratch = torch.zeros(5, WIDTH)
    with refused("buffer 'table.values' .* on the meta device"):
        model(batch(0))
    for module in model.modules():
        module.to_empty(device=DEVICE, recurse=False)
    with refused("buffer 'values' of Table is read"):
        model(batch(0))
    with refused("buffer 'values' of Table is read"):
        torch.compile(model, backend="eager")(batch(0))


WRITES = {
    "copy": lambda table, values: table.values.copy_(values),
    "copy to data": lambda table, values: table.values.data.copy_(values),
    "slices": lambda table, values: table.values.data.__setitem__(slice(None), values),
    "out": lambda table, values: torch.cat([values], out=table.values),
    "assign data": lambda table, values: setattr(table.values, "data", values),
    "assign": lambda table, values: setattr(table, "values", values),
    "zero": lambda table, _values: nn.init.zeros_(table.values.data),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("write", WRITES)
def test_a_written_buffer_is_an_ordinary_one(write, dtype):
    def program(run):
        model = emptied(dtype) if run.sharded else initialized(WithTable(dtype))
        WRITES[write](model.table, torch.arange(WIDTH).remainder(2).mul(0xA5).to(dtype))
        run.train(model, steps=1)
        assert type(model.table.values) is torch.Tensor
        return model

    check_same(program)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_loaded_buffer_compiles(dtype, folder):
    source = WithTable(dtype, persistent=True)
    source.table.values.copy_(torch.full([WIDTH], 0xA5))
    expected = source(batch(0))
    libfsdp.save_checkpoint(folder / "saved", Run(sharded=True).shard(source))
    model = on_meta(dtype, persistent=True).to_empty(device=DEVICE)
    libfsdp.load_checkpoint(folder / "saved", model)
    model.table.scratch.zero_()
    model.table.unread.zero_()
    torch.compiler.reset()
    model.table.compile(backend="eager", fullgraph=True)
    assert_close(model(batch(0)), expected)
