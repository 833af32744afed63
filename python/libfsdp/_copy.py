"""`copy.deepcopy` of a managed module gives one that is sharded in the same way."""

import copy
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from torch import nn

from ._engine import _C, refuse, refuse_to_pickle
from ._managed import plain_class, plain_state
from ._placed import placed_of
from ._records import Record, Unit, record_of

Shard = Callable[[list[nn.Module], Unit, None, list[nn.Module], list[Any]], None]


def allow_deepcopy(module: nn.Module, shard: Shard) -> None:
    vars(module)["__deepcopy__"] = _Copier(weakref.ref(module), shard)


@dataclasses.dataclass
class _Copier:
    module: weakref.ref[nn.Module]
    shard: Shard

    def __call__(self, memo: dict[int, Any]) -> nn.Module:
        root = cast(nn.Module, self.module())
        managed = [m for m in root.modules() if "__deepcopy__" in vars(m) and id(m) not in memo]
        for module in managed:
            memo[id(module)] = object.__new__(plain_class(module))
        for parameter in root.parameters():  # The host has room for a model before it is sharded.
            copy_parameter(parameter, memo, torch.device("cpu"))
        for module in reversed(managed):
            state = copy.deepcopy(plain_state(module), memo)
            if nn.utils.parametrize.is_parametrized(module):
                vars(memo[id(module)]).update(state)
            else:
                memo[id(module)].__setstate__(state)

        ignored_params = [memo[id(p)] for p in root.parameters() if _C.is_ignored(p)]
        ignored = [m for m in root.modules() if (record := record_of(m)) and not record.unit]
        for unit, modules in _units_in(root, managed):
            copies = [memo[id(module)] for module in modules]
            self.shard(copies, unit, None, [memo[id(m)] for m in ignored], ignored_params)
        return cast(nn.Module, memo[id(root)])

    def __reduce__(self) -> NoReturn:
        refuse_to_pickle()


def copy_parameter(parameter: torch.Tensor, memo: dict[int, Any], device: torch.device) -> None:
    """Puts one plain, whole copy in the memo for both shard and attribute."""
    if (pair := _C.handle_and_shard(parameter)) and id(parameter) not in memo:
        whole, shard = pair
        if _C.is_encoded(shard):
            raise refuse("a model with a frozen_codec can't be copied. Build and load another.")
        if placed_of(shard):
            raise refuse("a model with DTensor parameters can't be copied. Build and load another.")
        exact = _C.whole_parameter(shard.detach())
        copied = nn.Parameter(exact.to(device, copy=True), whole.requires_grad)
        memo[id(whole)] = memo[id(shard)] = copied


def _units_in(root: nn.Module, managed: list[nn.Module]) -> list[tuple[Unit, list[nn.Module]]]:
    """In the order in which they were made, each with its modules' outermost wrappers."""
    units: dict[Unit, dict[Record, nn.Module]] = {}
    for module in managed:
        record = cast(Record, record_of(module))
        if record.unit and (record.controls or module is root):
            units.setdefault(record.unit, {}).setdefault(record, module)
    return [(unit, list(units[unit].values())) for unit in sorted(units, key=lambda u: u.number)]
