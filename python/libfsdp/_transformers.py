"""How `transformers` turns a folder's tensors into a model's: it renames, joins and splits them.

Its own rules run here, first on the meta device for the names and shapes, and then on the values.
"""

import copy
import importlib
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ._engine import _C
from ._mirror import state_tensors
from ._records import layers_of

Fetch = Callable[[str], torch.Tensor]


def has_rules(module: nn.Module) -> bool:
    """Before version 5, `transformers` stored a model's tensors under their own names."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(layers_of(module)[-1], base) and (
        "transformers.core_model_loading" in sys.modules
    )


@dataclass
class _Group:
    """The stored tensors that one converter takes together."""

    model: Any
    converter: Any
    first_key: str
    sources: dict[str, list[str]] = field(default_factory=dict)  # By the converter's pattern.

    def run(self, fetch: Fetch, part: slice = slice(None)) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, names in self.sources.items():
            for name in names[part]:
                converter.add_tensor(self.first_key, name, pattern, fetch(name))
        try:
            results = converter.convert(self.first_key, model=self.model, config=self.model.config)
        except Exception as error:
            raise ValueError(
                f"transformers can't make '{self.first_key}' of the files' tensors: {error}"
            ) from error
        return {key: each[0] if isinstance(each, list) else each for key, each in results.items()}

    def has_a_source_for_each_row(self) -> bool:
        """As when experts are stacked. A rank then needs to read only its own."""
        steps = [(type(op).__name__, getattr(op, "dim", 0)) for op in self.converter.operations]
        return steps[0] == ("MergeModulelist", 0) and all(
            name == "Concatenate" and dim > 0 for name, dim in steps[1:]
        )


class Plan:
    """Where each of a model's keys comes from. `stored` has the files' names, on the meta device.

    A tensor that the model has no use for keeps its name, so that the load reports it.
    """

    def __init__(self, module: nn.Module, stored: Mapping[str, torch.Tensor]) -> None:
        self.renamed: dict[str, str] = {}
        self.converted: dict[str, torch.Tensor] = {}
        self._groups: dict[str, _Group] = {}
        model: Any = layers_of(module)[-1]
        own = state_tensors(module)
        self.optional = set(_matching(own, model._keys_to_ignore_on_load_missing))
        for group in self._sort(model, own, stored):
            self._add_group(group, stored)
        ignored = set(_matching(self.renamed, model._keys_to_ignore_on_load_unexpected))
        for key in ignored - own.keys():
            del self.renamed[key]

    def _sort(
        self, model: nn.Module, own: Mapping[str, torch.Tensor], names: Iterable[str]
    ) -> Iterable[_Group]:
        """Notes the names that only change, and returns the rest."""
        loading = importlib.import_module("transformers.core_model_loading")
        mapping = importlib.import_module("transformers.conversion_mapping")
        rules = mapping.get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        prefix = model.base_model_prefix
        groups: dict[str, _Group] = {}
        for name in sorted(names, key=loading.dot_natural_key):
            key, pattern = loading.rename_source_key(name, renamings, converters, prefix, own)
            if key not in own and name in own:
                key, pattern = loading.rename_source_key(name, [], [], prefix, own)
            if pattern is None or key not in own:
                self._add_renamed(key, name)
            else:
                group = groups.setdefault(key, _Group(model, by_pattern[pattern], key))
                group.sources.setdefault(pattern, []).append(name)
        return groups.values()

    def _require_free(self, key: str, name: str) -> None:
        if key in self.renamed or key in self.converted:
            other = self.renamed.get(key) or next(iter(self._groups[key].sources.values()))[0]
            raise ValueError(f"the files hold '{key}' twice: in '{other}' and in '{name}'")

    def _add_renamed(self, key: str, name: str) -> None:
        self._require_free(key, name)
        self.renamed[key] = name

    def _add_group(self, group: _Group, stored: Mapping[str, torch.Tensor]) -> None:
        first = next(iter(group.sources.values()))[0]
        for key, empty in group.run(stored.__getitem__).items():
            if empty is stored[first]:
                self._add_renamed(key, first)
            else:
                self._require_free(key, first)
                self.converted[key], self._groups[key] = empty, group

    def convert(self, key: str, first_row: int, rows: int, fetch: Fetch) -> torch.Tensor:
        group, part = self._groups[key], slice(first_row, first_row + rows)
        if group.has_a_source_for_each_row():
            return group.run(fetch, part)[key]
        whole = group.run(fetch)[key]
        return whole[part] if whole.dim() > 0 else whole[None]


def _matching(keys: Iterable[str], patterns: Iterable[str] | None) -> list[str]:
    return [key for key in keys if any(re.search(pattern, key) for pattern in patterns or ())]


def first_misread_key(module: nn.Module) -> str | None:
    """A key that `transformers` would convert or move, if it were stored as the model has it."""
    stored = {}
    for key, tensor in state_tensors(module).items():
        pair = _C.handle_and_shard(tensor)
        stored[key] = torch.empty((pair[0] if pair else tensor).shape, device="meta")
    plan = Plan(module, stored)
    return next((key for key in stored if plan.renamed.get(key) != key), None)
