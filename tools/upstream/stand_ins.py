"""Replaces the parts of PyTorch's test harness that start ranks or ask for GPUs."""

import contextlib
import importlib
import unittest
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from on_cpu import MOST_RANKS
from torch.testing._internal import common_distributed, common_utils


class RankTest(common_utils.TestCase):
    """A test as one rank sees it. The first subtest that fails ends it."""

    rank = 0
    world_size = MOST_RANKS
    subtest = ""
    run_subtests = common_distributed.run_subtests

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        return dist.group.WORLD

    def setUp(self) -> None:
        """PyTorch's reads the options of its own runner."""

    @contextlib.contextmanager
    def subTest(self, msg: object = None, **params: object) -> Iterator[None]:
        self.subtest = ", ".join(f"{name}={value}" for name, value in params.items())
        yield
        self.subtest = ""


def _needs_ranks(count: int, **_options: object) -> Callable[[Any], Any]:
    return unittest.skipIf(count > MOST_RANKS, f"it needs {count} ranks")


def replace_harness() -> None:
    """Call it before a test file is loaded."""
    modules = {
        name: vars(importlib.import_module(f"torch.testing._internal.common_{name}"))
        for name in ("cuda", "distributed", "fsdp", "utils")
    }
    modules["cuda"].update(TEST_CUDA=True)
    modules["distributed"].update(skip_if_lt_x_gpu=_needs_ranks)
    modules["utils"].update(get_cycles_per_ms=lambda *_: 0)
    modules["fsdp"].update(
        FSDPTest=RankTest,
        FSDPTestContinuous=RankTest,
        FSDPTestMultiThread=RankTest,
        test_compiled_fsdp=modules["fsdp"]["compiled_fsdp_test"],  # Its name in older sources.
    )
