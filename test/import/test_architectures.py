"""Exported models train in C++ to the losses and weights of one Python process."""

import functools

import pytest
import torch
from architectures import ARCHITECTURES, images, series
from driver import STEPS, assert_trained, export, obey_each, train, training


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("exported"), {}
    for name, (build, batch_at, unit) in ARCHITECTURES.items():
        torch.manual_seed(0)
        model, batches = build().train(), [batch_at(step) for step in range(STEPS)]
        dims = (0,) if batch_at in (images, series) else (0, 1)
        path = export(model, folder / f"{name}.pt2", *batches[0], dims)
        made[name] = path, unit, training(batches), train(model, batches)
    return made


@pytest.fixture(scope="module")
def results(cases):
    @functools.cache
    def of(way):
        scripts = {
            name: [
                ("load", path, {"recompute": unit} if "recomputed" in way else {}),
                *([] if way == "plain" else [("shard", {"wrap": unit})]),
                *steps,
            ]
            for name, (path, unit, steps, _) in cases.items()
        }
        ranks = 1 if way == "plain" else int(way[0])
        return obey_each(scripts, ranks=ranks, simulated="simulated" in way)

    return of


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("way", ["plain", "1", "2", "3", "3, recomputed", "2, simulated GPUs"])
def test_it_trains_as_in_python(cases, results, way, name):
    found = results(way)[name]
    assert_trained(found, cases[name][-1])
    if way != "plain":
        assert len(found[1].splitlines()) > 2, "the table shows only one unit"
