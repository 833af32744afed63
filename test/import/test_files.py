"""How `load_model` reads its file, and what it says of one that it can't run."""

import json
import os
import random
import zipfile

import pytest
import torch
from driver import BATCH, assert_refused, export, obey, obey_each, on_json, rewrite
from test_export import module_with, nested, with_autocast, with_branches, with_sizes, with_updates
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
GRAPH = "models/model.json"
X = (torch.ones(BATCH, 4),)


def save(model, path, inputs):
    if path.suffix == ".pt2":
        return export(model, path, inputs)
    torch.jit.script(model).save(path)
    return path


@pytest.mark.parametrize("name", ["m.pt2", "m.pt"])
def test_a_rank_reads_and_holds_only_its_rows(tmp_path, name):
    model = nn.Sequential(*(nn.Linear(1500, 1500) for _ in range(6)))
    path = save(model, tmp_path / name, (torch.ones(2, 1500),))
    load = [("load", path, {}), ("shard", {"wrap": "Linear"})]
    small = [("load", save(nn.Linear(4, 4), tmp_path / f"small{name}", X), {}), ("shard", {})]
    *_, before, _, _, after, weights = obey(
        [*small, ("counts",), *load, ("counts",), ("weights",)], 3
    )
    size = path.stat().st_size
    assert 0.33 * size < after[0] - before[0] < 0.36 * size
    assert after[1] - before[2] < 0.45 * size
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=0)


def test_all_ranks_start_from_the_weights_of_rank_0(tmp_path):
    models = [nn.Linear(4, 6) for _ in range(2)]
    for rank, model in enumerate(models):
        (tmp_path / str(rank)).mkdir()
        export(model, tmp_path / f"{rank}/m.pt2", X)
    shard = [("shard", {}), ("weights",)]
    results = obey_each(
        {
            "other files": [("load", tmp_path / "{}/m.pt2", {}), *shard],
            "a write": [("load", tmp_path / "0/m.pt2", {}), ("touch", "bias"), *shard],
        },
        ranks=2,
    )
    expected = dict(models[0].state_dict())
    torch.testing.assert_close(results["other files"][-1], expected)
    torch.testing.assert_close(results["a write"][-1], expected | {"bias": 2 * expected["bias"]})


def test_weights_of_any_layout_are_read(tmp_path):
    model, flat = module_with(lambda self, x: self.b(self.a(x))), torch.randn(40)
    model.a.weight = nn.Parameter(flat[4:20].view(4, 4).t())
    model.b.weight = nn.Parameter(flat[20:36].view(4, 4))
    model.register_parameter("empty", nn.Parameter(torch.ones(0, 3)))
    model.register_parameter("single", nn.Parameter(torch.tensor(2.0)))
    torch.export.save(torch.export.export(model, X), path := tmp_path / "m.pt2")
    results = obey(
        [("load", path, {}), ("weights",), ("load", path, {}), ("shard", {}), ("weights",)], 3
    )
    torch.testing.assert_close(results[1::3], [dict(model.state_dict())] * 2)


def test_a_file_may_change_only_once_it_has_been_read(tmp_path):
    paths = [export(module_with(with_updates), tmp_path / f"{i}.pt2", X) for i in range(2)]
    call = ("call", X, {})
    early = [("load", paths[0], {}), ("overwrite", paths[0]), call]
    late = [("load", paths[1], {}), call, ("overwrite", paths[1]), ("weights",)]
    results = obey_each({"early": early, "late": late})
    assert_refused(results["early"][-1], "CheckpointError", "has been written to since")
    torch.testing.assert_close(results["late"][-1]["b.bias"], module_with(None).b.bias)


@torch.library.custom_op("tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


def test_a_file_that_cannot_run_is_refused_by_its_cause(tmp_path):
    good = export(nn.Linear(4, 4), tmp_path / "good.pt2", X)
    script = save(nn.Linear(4, 4), tmp_path / "good.pt", X)
    names = (tmp_path / f"{i}.pt2" for i in range(99))

    def written(data):
        (path := next(names)).write_bytes(data)
        return path

    def changed(record, change, source=good):
        return rewrite(source, next(names), {record: change})

    def first_node(**fields):
        return on_json(lambda json: json["graph_module"]["graph"]["nodes"][0].update(fields))

    compiled = changed(GRAPH, lambda _: None)
    with zipfile.ZipFile(compiled, "a") as archive:
        archive.writestr("good/data/aotinductor/model/kernel.so", "")
    with (
        zipfile.ZipFile(good) as old,
        zipfile.ZipFile(packed := next(names), "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    torch.save({"weight": X[0]}, weights := next(names))
    files = {
        "can't open": tmp_path / "absent",
        "regular file": tmp_path,
        "is no archive": written(b""),
        "no archive of torch.export.save": written(b"version https://git-lfs"),
        "truncated or damaged": written(good.read_bytes()[:-100]),
        "file of torch.save": weights,
        "AOTInductor": compiled,
        "it is compressed": packed,
        'archive has version "1"': changed("archive_version", lambda _: "1"),
        r"schema version 9\.0": changed(
            GRAPH, on_json(lambda json: json.update(schema_version={"major": 9, "minor": 0}))
        ),
        "'torch.ops.tests.twice.default': that operator is not registered": export(
            module_with(lambda _, x: twice(x)), next(names), X
        ),
        "'os.system': it is a Python function": changed(GRAPH, first_node(target="os.system")),
        "only cond, while_loop": changed(GRAPH, first_node(target="torch.ops.higher_order.scan")),
        "nested more than 64 deep": changed(GRAPH, lambda _: "[" * 100_000),
        "more than 10000000 values": changed(GRAPH, lambda _: "[" + "0," * 10_000_001),
        "nested more than 200 deep": changed(
            GRAPH, on_json(lambda json: json.update(guards_code=["(" * 100_000]))
        ),
        "reaches beyond its storage": changed("weight_0", lambda data: data[:-4]),
        "lacks the record 'data/weights/weight_1'": changed("weight_1", lambda _: None),
        "Python object": changed(
            "weights_config.json",
            lambda data: data.replace(b'"use_pickle": false', b'"use_pickle": true'),
        ),
        "TorchScript refuses it.*aten::missing": changed(
            ".py", lambda data: data.replace(b"torch.linear", b"torch.missing"), script
        ),
    }
    results = obey([("load", path, {}) for path in files.values()])
    for result, (words, path) in zip(results, files.items(), strict=True):
        assert_refused(result, "CheckpointError", words)
        assert str(path) in result


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list) and key not in ("tensor_values", "metadata"):
            yield from places_in(value[key])


def mutated(text, draw):
    parsed = json.loads(text)
    places = list(places_in(parsed))
    parent, key = draw.choice(places)
    other, its_key = draw.choice(places)
    odd = [
        None,
        -1,
        0,
        1,
        3,
        2**40,
        2**63 - 1,
        0.5,
        True,
        "",
        "a..b",
        [],
        {},
        [[]],
        {"as_none": True},
    ]
    if isinstance(old := parent[key], str) and len(old) > 8 and draw.random() < 0.7:
        at = draw.randrange(len(old))
        parent[key] = (
            old[:at]
            + draw.choice(["", "(", "]", ",", ";", "'", "**", "9"])
            + old[at + draw.randrange(9) :]
        )
    elif draw.random() < 0.2:
        del parent[key]
    else:
        parent[key] = json.loads(json.dumps(draw.choice([draw.choice(odd), other[its_key]])))
    return json.dumps(parsed)


def test_a_mutated_file_runs_or_is_refused(tmp_path):
    """FSDP_TEST_ROUNDS and FSDP_TEST_SEED ask for a longer run, or another."""
    draw = random.Random(os.environ.get("FSDP_TEST_SEED", "0"))
    more = {"rows": [torch.ones(5), torch.ones(7)], "bias": torch.ones(4)}
    calls = {each: (X, {}) for each in (with_autocast, with_branches, with_sizes, with_updates)}
    calls[lambda self, x, more: nested(self, x, more, Right, scale=2)["y"]] = ((*X, more), {})
    seeds = [
        (export(module_with(f), tmp_path / f"seed{i}.pt2", *call), call)
        for i, (f, call) in enumerate(calls.items())
    ]
    commands = []
    for turn in range(int(os.environ.get("FSDP_TEST_ROUNDS", "1000"))):
        seed, call = draw.choice(seeds)
        record = draw.choice([GRAPH] * 4 + ["weights_config.json", "constants_config.json"])
        path = rewrite(seed, tmp_path / f"{turn}.pt2", {record: lambda text: mutated(text, draw)})
        commands += [
            ("load", path, {"recompute": "Linear"} if turn % 4 == 0 else {}),
            ("call", *call),
        ]
    results = obey(commands)
    loads = {(result or "").partition(":")[0] for result in results[::2]}
    assert {"", "CheckpointError"} <= loads <= {"", "CheckpointError", "UsageError"}
    assert any(isinstance(result, tuple) for result in results[1::2])


class Right:
    right = torch.ones(3)
