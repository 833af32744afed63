"""Works beside PyTorch's other kinds of parallelism, which look for FSDP2's modules."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable.contract import _get_registry
from torch.distributed._composable.replicate import _ReplicateState

from ._engine import _C
from ._module import FSDPModule


def replicated_below(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules whose gradients the composable `replicate` averages. FSDP2 leaves them too."""
    modules = (module for root in roots for module in root.modules())
    return [module for module in modules if "replicate" in (_get_registry(module) or ())]


def start_replicating(
    original: Callable[..., object], state: _ReplicateState, *args: object, **kwargs: object
) -> None:
    """What `replicate` trains is in no unit on purpose."""
    original(state, *args, **kwargs)
    for parameter in state._param_list:
        make_room_for_hooks(parameter)
        _C.ignore(parameter)


def make_room_for_hooks(parameter: Any) -> None:  # noqa: ANN401
    """A tensor has room for one post-accumulate hook, which both Python and the engine want.

    Python fills it whenever the tensor gets a table of hooks. So a parameter gets its table before
    it is ignored, for the engine's mark to call.
    """
    if not _C.is_ignored(parameter) and parameter._post_accumulate_grad_hooks is None:
        parameter._post_accumulate_grad_hooks = OrderedDict()


class _OnlyFsdp2(type):
    def __instancecheck__(cls, module: object) -> bool:
        return isinstance(module, fsdp.FSDPModule) and not isinstance(module, FSDPModule)


def hide_from_pipeline_stages() -> None:
    """A stage would end FSDP2's backward by hand. Ours ends by itself, like a plain module's."""
    from torch.distributed.pipelining import stage  # Too slow to import with the package.

    vars(stage)["FSDPModule"] = _OnlyFsdp2("FSDPModule", (), {})
