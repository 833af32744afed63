"""The engine works on C++ modules. So each call gets a tree of those, over the same tensors."""

import warnings

from torch import nn

from ._engine import _C, refuse
from ._records import RECORD, layers_of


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
            if self.for_state and type(module).get_extra_state is not nn.Module.get_extra_state:
                warnings.warn(
                    f"libfsdp leaves out the extra state of {type(module).__name__}. Pass it among "
                    "a checkpoint's values.",
                    stacklevel=1,
                )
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
    """For a call that reads or writes what `state_dict()` holds."""
    return Mirror(for_state=True).add(module)


def state_names(outer: nn.Module) -> list[str]:
    module = layers_of(outer)[-1]
    names = [n for n, t in [*module._parameters.items(), *module._buffers.items()] if t is not None]
    for name, child in module._modules.items():
        names += [] if child is None else [f"{name}.{below}" for below in state_names(child)]
    return names
