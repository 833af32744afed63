"""Exports models, has importer.cpp train them, and trains them in Python to compare."""

import copy
import json
import os
import re
import tempfile
import zipfile
from pathlib import Path

import torch
from running import run
from torch.export import Dim
from torch.utils._pytree import tree_map

STEPS = 5
BATCH = 6


def is_error(result):
    return isinstance(result, str) and "Error: " in result


def obey(commands, ranks=1, simulated=False):
    """Returns the result of each command."""
    variables = {"OMP_NUM_THREADS": "1"}
    program = ["importer"]
    if simulated:
        library = Path(os.environ["FSDP_BUILD_DIR"], "lib/libtest-device.so")
        program = ["env", "FSDP_TEST_DEVICE=sim", f"LD_PRELOAD={library}", *program]
    with tempfile.TemporaryDirectory() as folder:
        given, results = Path(folder, "commands"), Path(folder, "results")
        torch.save(tree_map(lambda x: str(x) if isinstance(x, Path) else x, commands), given)
        run("fsdp-run", "-n", ranks, *program, given, results, **variables)
        answers = torch.load(results, weights_only=False)
    print(*(each for each in answers if is_error(each)), sep="\n")
    return answers


def obey_each(scripts, **options):
    """Runs several lists of commands in one job, which saves its start."""
    results = iter(obey([command for script in scripts.values() for command in script], **options))
    return {name: [next(results) for _ in script] for name, script in scripts.items()}


def export(model, path, args=(), kwargs=None, dims=(0,), **options):
    """Those dimensions of every input are dynamic, if the model lets them be."""
    shapes = torch.export.ShapesCollection()

    def mark(value):
        if isinstance(value, torch.Tensor):
            shapes[value] = dict.fromkeys(dims, Dim.AUTO)

    tree_map(mark, (args, kwargs))
    options = {"dynamic_shapes": shapes if dims else None} | options
    torch.export.save(torch.export.export(copy.deepcopy(model), args, kwargs, **options), path)
    return path


def loss_of(result):
    first = result if isinstance(result, torch.Tensor) else result[0]
    return first if first.dim() == 0 else (first - 1).square().mean()


def train(model, batches):
    """Returns what `training` makes importer return."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
    losses = []
    for args, kwargs in batches:
        optimizer.zero_grad()
        loss = loss_of(model(*args, **kwargs))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return [*losses, dict(model.state_dict())]


def training(batches):
    return [*(("step", *batch) for batch in batches), ("weights",)]


def assert_trained(results, expected, tolerance=1e-5):
    assert not any(map(is_error, results))
    torch.testing.assert_close(results[-len(expected) :], expected, rtol=0, atol=tolerance)


def assert_refused(result, kind, words):
    assert isinstance(result, str) and result.startswith(kind), result
    assert re.search(words, result), result


def rewrite(source, target, records):
    """Each function changes the record whose name ends so, or gives None to drop it."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            for ending, change in records.items():
                data = change(data) if name.endswith(ending) else data
            if data is not None:
                new.writestr(name, data)
    return target


def on_json(change):
    def apply(data):
        change(parsed := json.loads(data))
        return json.dumps(parsed)

    return apply
