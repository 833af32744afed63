"""The rules for which of FSDP2's names are private.

An imported name is private if it comes from a private module of `torch.distributed.fsdp`, and that
package doesn't export it. An attribute is private if it starts with an underscore, and FSDP2's
source defines it.
"""

import ast
import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

from torch.distributed import fsdp
from torch.testing._internal import common_fsdp


def is_private_attribute(name: str) -> bool:
    return name.startswith("_") and name in _names_defined_by_fsdp2()


@functools.cache
def _names_defined_by_fsdp2() -> set[str]:
    files = Path(inspect.getfile(fsdp.FSDPModule.unshard)).parent.glob("*.py")
    text = "".join(file.read_text() for file in files)
    return set(re.findall(r"(?:def |self\.)(\w+)(?:\(|:| =)", text))


class Uses:
    """Finds what a file's tests use, through its own helpers and those of PyTorch's harness."""

    def __init__(self, tree: ast.Module) -> None:
        self._classes = {each.name: each for each in tree.body if isinstance(each, ast.ClassDef)}
        self._helpers = _definitions(_harness()) | _definitions(tree) | self._classes
        self.private = {*_private_imports(_harness()), *_private_imports(tree)}

    def names(self, kind: type, method: str) -> set[str]:
        """The global names that a test may read."""
        known = dict(self._helpers)
        for base in reversed(kind.__mro__):
            if node := self._classes.get(base.__name__):
                known |= {f"self.{name}": each for name, each in _definitions(node).items()}
        found: set[str] = set()
        waiting = {f"self.{method}"}
        while waiting:
            found.add(name := waiting.pop())
            if name in known:
                waiting |= set(_names_in(known[name])) - found
        return found


@functools.cache
def _harness() -> ast.Module:
    return ast.parse(inspect.getsource(common_fsdp))


def _definitions(scope: ast.Module | ast.ClassDef) -> dict[str, ast.stmt]:
    return {each.name: each for each in scope.body if isinstance(each, ast.FunctionDef)}


def _names_in(definition: ast.stmt) -> Iterator[str]:
    for node in ast.walk(definition):
        match node:
            case ast.Name(name):
                yield name
            case ast.Attribute(ast.Name("self"), name):
                yield f"self.{name}"


def _private_imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and f"{fsdp.__name__}._" in (node.module or ""):
            yield from (
                each.asname or each.name for each in node.names if each.name not in fsdp.__all__
            )
