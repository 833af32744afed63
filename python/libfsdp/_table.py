"""A module's attribute is the entry of `parameters()`, and in a forward the handle."""

import weakref
from typing import Any, NoReturn

import torch
from torch import nn

from ._engine import _C, refuse_to_pickle
from ._placed import as_in_forward, placed_of


class ParameterTable(dict[str, Any]):
    """A module's `_parameters`, which holds the shards.

    While it is shown, the handles are in the module's `__dict__`, where Python and Dynamo look
    first. Tying weights, `functional_call` and pruning write here, so it keeps those in step.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = weakref.ref(module)
        self.handles: dict[str, torch.Tensor | None] = {}
        self.is_shown = False
        self.placed: set[str] = set()

    def __getitem__(self, name: str) -> Any:  # noqa: ANN401
        """A checkpoint may repeat part of a forward outside any unit's call.

        A DTensor is made only now, since autograd would otherwise hold its gradient back until it
        had gone through all that came after.
        """
        if self.is_shown and name in self.placed:
            return as_in_forward(self.handles[name])
        if not torch.compiler.is_compiling() and _C.is_recomputing():
            return as_in_forward(self.handles[name])
        return dict.__getitem__(self, name)

    def __setitem__(self, name: str, value: torch.Tensor | None) -> None:
        pair = _C.handle_and_shard(value) if isinstance(value, nn.Parameter) else None
        self.handles[name], shard = pair or (value, value)
        (self.placed.add if placed_of(shard) else self.placed.discard)(name)
        super().__setitem__(name, shard)
        if self.is_shown:
            self.show()

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        del self.handles[name]
        vars(self.module()).pop(name, None)

    def __reduce__(self) -> NoReturn:
        refuse_to_pickle()

    def pop(self, name: str, /, *default: object) -> object:
        value = super().pop(name, *default)
        if self.handles.pop(name, self) is not self:
            vars(self.module()).pop(name, None)
        return value

    def show(self) -> None:
        self.is_shown = True
        if (module := self.module()) is not None:
            module.__dict__.update(self.handles)
            for name in self.placed:
                module.__dict__.pop(name, None)

    def hide(self) -> None:
        self.is_shown = False
        if (module := self.module()) is not None:
            for name in self.handles:
                module.__dict__.pop(name, None)


#: Held weakly, so that a layer that has left the model frees its rows.
Tables = list[weakref.ref[ParameterTable]]


def tables_below(module: nn.Module) -> Tables:
    tables = (each._parameters for each in module.modules())
    return [weakref.ref(table) for table in tables if isinstance(table, ParameterTable) and table]


def show_handles(tables: Tables) -> list[ParameterTable]:
    """Returns those to hide afterwards, which no outer call has shown."""
    hidden = [table for each in tables if (table := each()) is not None and not table.is_shown]
    for table in hidden:
        table.show()
    return hidden
