"""Rewrites a test file's syntax tree, so that what it asks of CUDA happens on the CPU."""

import ast
import re
import unittest
from types import SimpleNamespace
from typing import NoReturn

import torch

MOST_RANKS = 4


class _Cuda(SimpleNamespace):
    """What the tests find in place of `torch.cuda`. It has no memory statistics and no timers."""

    def __getattr__(self, name: str) -> NoReturn:
        raise unittest.SkipTest(f"it needs torch.cuda.{name}")


_stream = SimpleNamespace(record_event=torch.cpu.Event, wait_stream=lambda _other: None)
CUDA = _Cuda(
    Stream=torch.cpu.Stream,
    _sleep=lambda _cycles: None,
    current_device=lambda: "cpu",
    current_stream=lambda: _stream,
    device_count=lambda: MOST_RANKS,
    stream=torch.cpu.stream,
    synchronize=torch.cpu.synchronize,
)
CUDA_NAME = "cuda_on_cpu"


class OnCpu(ast.NodeTransformer):
    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, str) and re.fullmatch(r"cuda(:\d+)?", node.value):
            node.value = "cpu"
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if ast.unparse(node) == "torch.cuda":
            return ast.copy_location(ast.Name(CUDA_NAME, ast.Load()), node)
        if node.attr == "cuda":
            node.attr = "cpu"
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Drops the device's index, which a CPU tensor doesn't have and DDP refuses."""
        if ast.unparse(node.func) == "torch.device":
            del node.args[1:]
        node.keywords = [each for each in node.keywords if each.arg != "device_ids"]
        return self.generic_visit(node)
