"""The engine works on C++ modules. So each call gets a tree of those, over the same tensors."""

import torch
from torch import nn

from ._engine import _C, refuse
from ._records import RECORD, follow_changes, layers_of, record_of


class Mirror:
    """It has the plain model's names, with no wrapper's. Children come before their parent."""

    def __init__(self, *, for_state: bool = False) -> None:
        self.for_state = for_state
        self.nodes: dict[nn.Module, _C.Node] = {}
        self.outermost: dict[nn.Module, nn.Module] = {}

    def add(self, outer: nn.Module) -> _C.Node:
        if not isinstance(outer, nn.Module):
            raise refuse(f"expected a torch.nn.Module, and got {type(outer).__name__}")
        module = layers_of(outer)[-1]
        if module not in self.nodes:
            left_out = module._non_persistent_buffers_set if self.for_state else ()
            record = vars(module).get(RECORD)
            self.nodes[module] = _C.Node(
                type(module).__name__,
                record and record.marks,
                [(name, p) for name, p in module._parameters.items() if p is not None],
                [(n, b) for n, b in module._buffers.items() if b is not None and n not in left_out],
                [(name, self.add(m)) for name, m in module._modules.items() if m is not None],
            )
            self.outermost[module] = outer
        return self.nodes[module]


def mirror_of(module: nn.Module) -> _C.Node:
    """For a call of all ranks that reads or writes what `state_dict()` holds."""
    if isinstance(module, nn.Module):
        follow_changes(record_of(module), frozen=True)
    return Mirror(for_state=True).add(module)


def state_tensors(outer: nn.Module) -> dict[str, torch.Tensor]:
    """The tensors of `mirror_of`, by name."""
    module = layers_of(outer)[-1]
    tensors = {
        name: tensor
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
    for name, child in module._modules.items():
        if child is not None:
            tensors |= {f"{name}.{key}": tensor for key, tensor in state_tensors(child).items()}
    return tensors
