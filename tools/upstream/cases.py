"""Loads a test file, which may be of another version than torch, and lists its tests."""

import ast
import sys
import unittest
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from unittest import mock

from on_cpu import CUDA, CUDA_NAME, MOST_RANKS, OnCpu
from private import Uses
from stand_ins import RankTest


@dataclass(frozen=True)
class Case:
    name: str
    kind: type[RankTest]
    method: str
    #: Why it can't run, if that is known beforehand.
    obstacle: str


def read_cases(file: Path) -> Iterator[Case]:
    tree = ast.parse(file.read_text(), file)
    uses = Uses(tree)
    module, missing = _load(file, OnCpu().visit(tree))
    topic = file.stem.removeprefix("test_fully_shard_")
    for name, kind in vars(module).items():
        if isinstance(kind, type) and kind.__module__ == module.__name__:
            for method in unittest.defaultTestLoader.getTestCaseNames(kind):
                obstacle = _obstacle(kind, method, uses, missing)
                yield Case(f"{topic}::{name}::{method}", kind, method, obstacle)


def _load(file: Path, tree: ast.Module) -> tuple[ModuleType, set[str]]:
    """Also returns the names that the installed torch lacks. Each is bound to a dummy."""
    module = sys.modules[file.stem] = ModuleType(file.stem)
    names = vars(module)
    names.update({"__file__": str(file), CUDA_NAME: CUDA})
    missing = set()

    def execute(statement: ast.stmt) -> None:
        exec(compile(ast.Module([statement], []), file, "exec"), names)

    for statement in tree.body:
        if not isinstance(statement, ast.ImportFrom):
            execute(statement)
            continue
        for alias in list(statement.names):
            statement.names = [alias]
            try:
                execute(statement)
            except ImportError:
                missing.add(name := alias.asname or alias.name)
                names[name] = mock.MagicMock(name=name)
    return module, missing


def _obstacle(kind: type, method: str, uses: Uses, missing: set[str]) -> str:
    names = uses.names(kind, method)
    if private := names & uses.private:
        return f"it uses the private {', '.join(sorted(private))}"
    if absent := names & missing:
        return f"the installed torch has no {', '.join(sorted(absent))}"
    if not issubclass(kind, RankTest):
        return "it starts its own processes"
    for each in (kind, getattr(kind, method)):
        if getattr(each, "__unittest_skip__", False):
            return f"skipped: {each.__unittest_skip_why__}"
    ranks = kind(method).world_size
    return f"skipped: it needs {ranks} ranks" if ranks > MOST_RANKS else ""
