"""`mp_policy` and `offload_policy`: FSDP2's own objects, and the casts at a unit's boundary."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed import fsdp
from torch.distributed.utils import _apply_to_tensors

from ._engine import _C, refuse
from .codecs import Codec

_CODECS = ("param_codec", "reduce_codec", "frozen_codec")
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclasses.dataclass(frozen=True)
class MixedPrecisionPolicy(fsdp.MixedPrecisionPolicy):
    """FSDP2's policy with more options. `fully_shard` accepts either class.

    It inherits `param_dtype` for gathering and computing, `reduce_dtype` for summing gradients,
    `output_dtype` for the module's result, and `cast_forward_inputs`, which casts its arguments to
    `param_dtype`. The shards and the optimizer's state keep the model's dtype.
    """

    #: The positions, counted from 0, or the names of arguments that must not be cast.
    exempt_inputs: tuple[int | str, ...] = ()
    #: Encodes the weights for each all-gather, so the unit computes with the decoded values. It
    #: needs a `param_dtype`. Like the next two, it leaves parameters of under two dimensions alone.
    param_codec: Codec | None = None
    #: Encodes each rank's gradients for the reduction. They are summed once they are decoded.
    reduce_codec: Codec | None = None
    #: Encodes the parameters that are frozen at `fully_shard`, for good. Their entries of
    #: `parameters()` then hold the bytes, and in a forward the module has the decoded values.
    frozen_codec: Codec | None = None


def native_codecs(policy: MixedPrecisionPolicy) -> list[_C.Codec | None]:
    codecs = [getattr(policy, name) for name in _CODECS]
    return [each if isinstance(each, _C.Codec | None) else _C.Codec(each) for each in codecs]


def checked_precision(policy: object) -> MixedPrecisionPolicy:
    if policy is None:
        return MixedPrecisionPolicy()
    if not isinstance(policy, fsdp.MixedPrecisionPolicy):
        raise refuse(f"mp_policy is {policy!r}; expected a MixedPrecisionPolicy")
    known = ("param_dtype", "reduce_dtype", "output_dtype", "cast_forward_inputs", "exempt_inputs")
    for field in dataclasses.fields(policy):
        value = getattr(policy, field.name)
        if field.name in _CODECS and not (value is None or isinstance(value, Codec)):
            raise refuse(f"mp_policy's {field.name} is {value!r}; expected a libfsdp.codecs.Codec")
        if field.name not in known + _CODECS and value != field.default:
            raise refuse(f"mp_policy's {field.name} is not supported")
        if field.name.endswith("_dtype") and value not in (None, *_FLOATS):
            raise refuse(f"mp_policy's {field.name} is {value!r}; expected one of {_FLOATS}")
    checked = MixedPrecisionPolicy(**vars(policy))
    exempt = checked.exempt_inputs
    if not isinstance(exempt, tuple | list | set) or not all(
        isinstance(each, str) or (isinstance(each, int) and each >= 0) for each in exempt
    ):
        raise refuse(f"exempt_inputs is {exempt!r}; expected a tuple of positions and keywords")
    return checked


def checked_offload(policy: object) -> fsdp.OffloadPolicy:
    if policy is None:
        return fsdp.OffloadPolicy()
    if type(policy) is fsdp.OffloadPolicy or isinstance(policy, fsdp.CPUOffloadPolicy):
        return policy
    raise refuse(f"offload_policy is {policy!r}; expected a CPUOffloadPolicy")


def cast_inputs(
    policy: MixedPrecisionPolicy,
    method: Callable[..., object],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    dtype = policy.param_dtype if policy.cast_forward_inputs else None

    exempt = set(policy.exempt_inputs)
    for position, name in enumerate(_positional_names(method) if exempt else ()):
        if {position, name} & exempt:  # However it is passed.
            exempt |= {position, name}

    def cast(key: int | str, value: object) -> object:
        return value if key in exempt else cast_floats(value, dtype)

    return (
        tuple(cast(position, value) for position, value in enumerate(args)),
        {keyword: cast(keyword, value) for keyword, value in kwargs.items()},
    )


def _positional_names(method: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(method).parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def cast_floats(value: object, dtype: torch.dtype | None) -> object:
    """A container is rebuilt only if something in it changes, since the callee may fill it."""

    def changes(tensor: torch.Tensor) -> bool:
        return tensor.dtype in _FLOATS and tensor.dtype != dtype

    if dtype is None or not any(map(changes, tensors_in(value, set()))):
        return value
    return _apply_to_tensors(lambda tensor: tensor.to(dtype) if changes(tensor) else tensor, value)


def tensors_in(value: object, seen: set[int]) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, Mapping):
            value = list(value.values())
        elif dataclasses.is_dataclass(value):
            value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        for element in value if isinstance(value, list | tuple | set) else ():
            yield from tensors_in(element, seen)
