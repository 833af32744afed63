"""What an exported graph may contain, and what `load_model` offers around it."""

import collections
import copy
import functools

import libfsdp
import pytest
import torch
import transformers as hf
from driver import (
    BATCH,
    STEPS,
    assert_refused,
    assert_trained,
    export,
    obey,
    obey_each,
    train,
    training,
)
from torch import nn
from torch.export import Dim


def batches(width=4):
    return [((torch.randn(BATCH, width),), {}) for _ in range(STEPS)]


def module_with(forward):
    """It has two layers, a buffer of each kind, and a constant."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
            self.register_buffer("count", torch.zeros(()))
            self.register_buffer("scratch", torch.ones(4), persistent=False)
            self.table = torch.arange(8.0).view(4, 2).t()

    Model.forward = forward
    return Model()


def without_gradients(self, x):
    with torch.no_grad():
        target = self.b(x)
    return self.a(x) - target + self.b.bias


def with_autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        rounded = self.a(x).detach()
        with torch.autocast("cpu", enabled=False):
            exact = self.b(x)
    return exact + rounded.float()


def with_branches(self, x):
    self.count += 1
    return torch.cond(self.count % 2 == 0, lambda y: self.a(y), lambda y: self.b(y).sin(), (x,))


def with_a_loop(self, x):
    def step(i, y):
        return i + 1, y.cos()

    return self.a(torch.while_loop(lambda i, _: i < 3, step, (torch.tensor(0), x))[1])


def with_updates(self, x):
    self.count += 1
    self.scratch.mul_(0.5)
    return self.a(x) * self.scratch + self.count * self.table[1] / 20 + torch.tensor([1.0, 2, 0, 1])


def with_sizes(self, x):
    rows = x.shape[0]
    doubled = torch.cat([x, x])[rows - 1 : 2 * rows - 1].roll(-1, 0)
    left, right = self.a(doubled).chunk(2, 1)
    scale = (rows * 3 // rows) ** 2 / (rows % rows + 9)
    return (left * right * scale).masked_fill(x[:, :2] > 9, -torch.inf)


def with_sizes_from_data(self, x):
    kept = x[x[:, 0] < 9]
    return self.a(kept) * (x[0, 0] < 9).sum().item()


def calling_twice(self, x):
    return self.a(self.b(self.a(x).tanh()))


FEATURES = [
    without_gradients,
    with_autocast,
    with_branches,
    with_a_loop,
    with_updates,
    with_sizes,
    with_sizes_from_data,
    calling_twice,
]


@pytest.mark.parametrize("way", ["sharded", "recomputed", "simulated", "strict"])
def test_what_a_graph_may_contain(tmp_path, way):
    scripts, expected = {}, {}
    for forward in FEATURES:
        name, model, data = forward.__name__, module_with(forward), batches()
        path = export(model, tmp_path / f"{name}.pt2", *data[0], strict=way == "strict")
        options = {"recompute": "a"} if way == "recomputed" and forward != with_branches else {}
        scripts[name] = [("load", path, options), ("shard", {"wrap": "*"}), *training(data)]
        expected[name] = train(model, data)
    for name, results in obey_each(scripts, ranks=3, simulated=way == "simulated").items():
        print(name)
        assert_trained(results, expected[name])


def test_a_functional_graph_writes_its_updates_back(tmp_path):
    model, data = nn.Sequential(module_with(with_updates), nn.BatchNorm1d(4)), batches()
    program = torch.export.export(copy.deepcopy(model), data[0][0]).run_decompositions({})
    assert program.graph_signature.buffers_to_mutate
    torch.export.save(program, tmp_path / "m.pt2")
    assert_trained(obey([("load", tmp_path / "m.pt2", {}), *training(data)]), train(model, data))


def test_a_batch_norm_without_weights_is_synchronized(tmp_path):
    model, data = (
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False), nn.Tanh()),
        batches(),
    )
    path = export(model, tmp_path / "m.pt2", *data[0])
    assert_trained(
        obey([("load", path, {}), ("shard", {}), *training(data)], 2), train(model, data)
    )


Pair = collections.namedtuple("Pair", ["left", "right"])
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


def nested(self, x, more, pair, *, scale, mode="sum", count=3):
    y = self.a(x) + more["rows"][1].sum() - more["rows"][0].sum() + pair.right.sum() + more["bias"]
    if x.shape[0] % 2 == 0 and x.shape[0] < more["rows"][0].shape[0] // 2 + 9:
        y = y * scale
    return {"y": y, "rest": (x.shape[0] / 4, None, [y * count, y]), "mode": {mode: y.sum()}}


def test_inputs_and_outputs_nest_and_are_checked(tmp_path):
    model, x = module_with(nested), torch.randn(6, 4)
    more = {"rows": [torch.randn(5), torch.randn(7)], "bias": torch.randn(4)}
    pair, kwargs = Pair(torch.randn(2), torch.randn(3)), {"scale": torch.randn(4), "count": 3}
    path = export(model, tmp_path / "m.pt2", (x, more, pair), kwargs)
    expected = tuple(model(x[:4], more, pair, **kwargs).values())
    pair, scale, turned = tuple(pair), kwargs["scale"], dict(reversed(more.items()))
    right = [
        ((x[:4], more, pair), kwargs),
        ((x[:4], turned, list(pair), scale), {}),
        ((x[:4],), {"pair": pair, "more": more, "scale": scale}),
    ]
    wrong = {
        r"on the condition \(L\['x'\].size\(\)\[0\] % 2\) == 0": ((x[:3], more, pair), kwargs),
        r"on the condition .*// 2": ((x.repeat(2, 1), more, pair), kwargs),
        r"x is Float\[6, 3\], but the graph needs 4": ((x[:, :3], more, pair), kwargs),
        r"x is Double\[6, 4\]; expected a Float": ((x.double(), more, pair), kwargs),
        "x is 5; expected a Float tensor": ((5, more, pair), kwargs),
        "count is 4, but export fixed it at 3": ((x, more, pair), kwargs | {"count": 4}),
        "scale is missing": ((x, more, pair), {}),
        "'mode' is unknown": ((x, more, pair), kwargs | {"mode": "sum"}),
        "'x' is unknown, or was given by position too": ((x, more, pair), kwargs | {"x": x}),
        "got 6 inputs": ((x, more, pair, scale, 3, 3), {}),
        r"elements: more\['rows'\], more\['bias'\]": ((x, {"rows": [], "b": x}, pair), kwargs),
    }
    calls = [("call", *each) for each in [*right, *wrong.values()]]
    results = obey([("load", path, {}), *calls])[1:]
    torch.testing.assert_close(results[: len(right)], [expected] * len(right))
    for result, words in zip(results[len(right) :], wrong, strict=True):
        assert_refused(result, "UsageError", words)


def test_the_ranges_and_relations_of_sizes_are_checked(tmp_path):
    model = module_with(lambda self, x, y: self.a(x)[1::2] + y[1:])
    half = Dim("half", min=3, max=9)
    shapes = {0: 2 * half}, {0: half + 1}
    path = export(
        model, tmp_path / "m.pt2", (torch.ones(8, 4), torch.ones(5, 4)), dynamic_shapes=shapes
    )
    sizes = [(18, 10), (7, 4), (8, 4), (20, 11), (4, 3)]
    calls = [("call", (torch.ones(x, 4), torch.ones(y, 4)), {}) for x, y in sizes]
    _, fits, odd, apart, large, small = obey([("load", path, {}), *calls])
    torch.testing.assert_close(fits[0], model(*calls[0][1]))
    assert_refused(odd, "UsageError", "the input x .* needs 8 in its dimension 0")
    assert_refused(apart, "UsageError", "the input y .* needs 5 in its dimension 0")
    for result in (large, small):
        assert_refused(result, "UsageError", "the input x .* outside the range")


def noisy(self, x):
    return self.a(x) + (torch.randn_like(x) if self.training else 0)


@pytest.mark.parametrize(
    ("middle", "words"),
    [
        (nn.Dropout(0.5), "'1' is in evaluation mode, but its aten::dropout"),
        (nn.BatchNorm1d(4), "'1' is in evaluation mode, but its aten::batch_norm"),
        (module_with(noisy), "'1' is in evaluation mode, but its aten::randn_like"),
        (nn.Dropout(0.0), None),
    ],
)
def test_evaluation_is_right_or_refused(tmp_path, middle, words):
    model, data = nn.Sequential(nn.Linear(4, 4), middle), batches()
    first = export(model.train(), tmp_path / "train.pt2", *data[0])
    second = export(model.eval(), tmp_path / "eval.pt2", *data[0])
    call, steps = ("call", *data[0]), training(data)
    both = [("load", first, {"eval_file": second}), ("shard", {})]
    results = obey_each(
        {
            "one file": [("load", first, {}), ("eval",), call],
            "one module": [*both, ("eval", "1"), call],
            "two files": [*both, ("eval",), call, ("train",), *steps, ("eval",), call],
        },
        ranks=2,
    )
    for way in ("one file", "one module"):
        if words:
            assert_refused(results[way][-1], "UsageError", words + ".*eval_file")
        else:
            torch.testing.assert_close(results[way][-1][0], model(*data[0][0]))
    model.load_state_dict(results["two files"][-3])
    torch.testing.assert_close(results["two files"][-1][0], model(*data[0][0]))


def test_a_graph_in_evaluation_mode_starts_in_it(tmp_path):
    model, data = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)), batches()
    first = export(model.train(), tmp_path / "train.pt2", *data[0])
    second = export(model.eval(), tmp_path / "eval.pt2", *data[0])
    other = export(nn.Linear(4, 4), tmp_path / "other.pt2", *data[0])
    *trained, _, refused, swapped, foreign = obey(
        [
            ("load", second, {}),
            *training(data),
            ("train",),
            ("call", *data[0]),
            ("load", second, {"eval_file": first}),
            ("load", first, {"eval_file": other}),
        ]
    )
    assert_trained(trained, train(model, data))
    assert_refused(refused, "UsageError", "'1' is in training mode")
    assert_refused(swapped, "CheckpointError", r"first file must be exported after train\(\)")
    assert_refused(foreign, "CheckpointError", "'weight' .* is another model")


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return x.round()

    @staticmethod
    def backward(_context, gradient):
        return gradient


class Quantized(nn.Linear):
    def forward(self, x):
        return Rounded.apply(super().forward(x))


def rounded(x, apply=Rounded.apply):
    return apply(x)


class QuantizedByAHelper(nn.Linear):
    def forward(self, x):
        return rounded(super().forward(x))


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


class ShiftedAgain(Shifted):
    def forward(self, x):
        y = super().forward(x)
        return nn.Softplus()(y)


@pytest.mark.parametrize("strict", [False, True])
def test_a_custom_function_is_refused_unless_it_may_be_differentiated(tmp_path, strict):
    direct, indirect, innocent = (
        export(nn.Sequential(kind(4, 4)), tmp_path / f"{i}.pt2", *batches()[0], strict=strict)
        for i, kind in enumerate([Quantized, QuantizedByAHelper, ShiftedAgain])
    )
    loads = [(direct, {}), (indirect, {}), (innocent, {}), (direct, {"custom": True})]
    results = obey([("load", *each) for each in loads])
    for result in results[:2]:
        assert_refused(result, "CheckpointError", r"test_export.py.*lost its backward")
    assert results[2:] == [None, None]


def test_what_would_train_otherwise_is_refused(tmp_path):
    x = (torch.ones(BATCH, 4),)
    plain = export(module_with(calling_twice), tmp_path / "plain.pt2", x)
    model = module_with(calling_twice)
    model.b.weight = nn.Parameter(model.a.weight.detach().t())
    torch.export.save(torch.export.export(model, x), shared := tmp_path / "shared.pt2")
    results = obey_each(
        {
            "'a.weight' and 'b.weight' are different tensors": [("load", shared, {})],
            "can't be cast": [("load", plain, {}), ("double",)],
            "'b' has been replaced": [("replace", "b"), ("call", x, {})],
            r'by_name\("c"\), which picks no module': [("load", plain, {"recompute": "c"})],
        }
    )
    for words, result in results.items():
        assert_refused(result[-1], ("UsageError", "CheckpointError"), words)


def llama(**options):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = hf.LlamaConfig(
        vocab_size=50, num_hidden_layers=2, use_cache=False, tie_word_embeddings=True, **sizes
    )
    return hf.LlamaForCausalLM(config, **options)


@functools.cache
def texts():
    tokens = torch.randint(50, (STEPS, BATCH, 8))
    return [((), {"input_ids": each, "labels": each.clone()}) for each in tokens]


def test_a_model_from_the_meta_device_takes_a_folder_and_python_takes_its_checkpoint(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path / "folder")
    with torch.device("meta"):
        empty = llama()
    inputs = {name: each.to("meta") for name, each in texts()[0][1].items()}
    without_table = export(empty, tmp_path / "bare.pt2", (), inputs)
    empty.model.rotary_emb = model.model.rotary_emb
    load, call = ("load", export(empty, tmp_path / "m.pt2", (), inputs), {}), ("call", *texts()[0])
    results = obey_each(
        {
            "inv_freq' was on the meta device": [("load", without_table, {})],
            "has no values, since": [load, call],
            "has no values yet": [("shard", {"wrap": "model.layers.*"}), call],
            "right": [
                ("pretrained", tmp_path / "folder"),
                *training(texts()),
                ("save", tmp_path / "c"),
            ],
        },
        ranks=3,
    )
    expected = train(model, texts())
    assert_trained(results.pop("right")[:-1], expected)
    for words, result in results.items():
        assert_refused(result[-1], ("UsageError", "CheckpointError"), words)
    libfsdp.load_pretrained(tmp_path / "c", model)
    torch.testing.assert_close(dict(model.state_dict()), expected[-1], rtol=0, atol=1e-5)


def test_a_tie_that_the_file_does_not_show_is_asked_for(tmp_path):
    def build():
        model = module_with(lambda self, x: self.a(x).tanh() @ self.last)
        model.first = model.last = nn.Parameter(torch.eye(4) / 2)
        del model.b, model.scratch, model.table
        return model

    model, data = build(), batches()
    torch.save(model.state_dict(), tmp_path / "weights.bin")
    path = export(build().to("meta"), tmp_path / "m.pt2", (data[0][0][0].to("meta"),))
    unknown, wrong, *trained = obey(
        [
            ("load", path, {}),
            ("load", path, {"ties": {"first": "a.bias"}}),
            ("load", path, {"ties": {"first": "last"}}),
            ("shard", {}),
            ("pretrained", tmp_path / "weights.bin"),
            *training(data),
        ],
        ranks=2,
    )
    assert_refused(unknown, "UsageError", "never reads 'first'.*LoadModelOptions::ties")
    assert_refused(wrong, "UsageError", "can't be tied")
    assert_trained(trained, train(model, data))


def test_mixed_precision_follows_the_exact_run(tmp_path):
    model = llama()
    load = ("load", export(model, tmp_path / "m.pt2", *texts()[0]), {})
    results = obey(
        [load, ("shard", {"wrap": "LlamaDecoderLayer", "bf16": True}), *training(texts())], 2
    )
    expected = train(model, texts())
    assert_trained(results, expected, tolerance=2e-3)
    assert abs(results[2] - expected[0]) > 1e-6


def test_values_are_freed_after_their_last_use_and_checkpoints_keep_none(tmp_path):
    class Long(nn.Module):
        def forward(self, x):
            for _ in range(10):
                x = x.sin()
            return x

    size = 40_000_000  # Above what malloc keeps for itself.
    model = nn.Sequential(nn.Linear(1, 1000), Long(), Long(), Long(), nn.AdaptiveAvgPool1d(1))
    x = (torch.ones(size // 4000, 1),)
    frozen = export(copy.deepcopy(model).requires_grad_(False), tmp_path / "frozen.pt2", x)
    path = export(model, tmp_path / "m.pt2", x)
    loads = [(frozen, {}), (path, {"recompute": "Long"}), (path, {})]
    results = obey_each(
        {
            i: [("load", *load), ("counts",), ("call", x, {}), ("counts",)]
            for i, load in enumerate(loads)
        }
    )
    without, recomputed, kept = (
        (end[1] - start[2]) / size for _, start, _, end in results.values()
    )
    assert without < 2.5 and recomputed < 15 and kept > 29
