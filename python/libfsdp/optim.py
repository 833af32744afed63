"""Optimizers that work on this rank's rows. They also take plain parameters."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from ._engine import _C, never_compiled, refuse

__all__ = ["AdamW8bit", "Muon"]


class _Codes:
    """Hides a tensor of codes from `load_state_dict`, which would cast it to floats."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


class _OwnOptimizer(Optimizer):
    _FIELDS: ClassVar[tuple[str, ...]]

    def _take_step(self, parameters: list[torch.Tensor], states: Any, group: Any) -> Any:  # noqa: ANN401
        raise NotImplementedError

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # noqa: ANN401
        with torch.enable_grad():
            loss = closure() if closure else None
        names = [*self._FIELDS, "", ""][:3]
        for group in self.param_groups:
            parameters = [p for p in dict.fromkeys(group["params"]) if p.grad is not None]
            states = [self.state[parameter] for parameter in parameters]
            before = [
                (int(each.get("step", 0)), [each.get(name) for name in names]) for each in states
            ]
            after = self._take_step(parameters, before, group | {"lr": float(group["lr"])})
            for state, (step, tensors) in zip(states, after, strict=True):
                state.update(zip(self._FIELDS, tensors, strict=False))
                state["step"] = torch.tensor(step, dtype=torch.float32, device="cpu")
        return loss


class AdamW8bit(_OwnOptimizer):
    """AdamW with a byte for each element of each moment, and a scale for each 256 of a row.

    Vectors, and matrices with rows of under 64 elements, keep their moments in their own dtype.
    `lr`, `betas`, `eps` and `weight_decay` are as for `torch.optim.AdamW`.
    """

    _FIELDS = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        """Takes parameters or groups of them, as every optimizer does."""
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    def _take_step(self, parameters: list[torch.Tensor], states: Any, group: Any) -> Any:  # noqa: ANN401
        return _C.step_adamw_8bit(parameters, states, group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a result of `state_dict()`, and leaves its bytes as bytes."""

        def hidden(value: object) -> object:
            is_codes = isinstance(value, torch.Tensor) and value.dtype == torch.uint8
            return _Codes(value) if is_codes else value  # type: ignore[arg-type]

        states = {
            key: {name: hidden(value) for name, value in state.items()}
            for key, state in state_dict["state"].items()
        }
        super().load_state_dict(state_dict | {"state": states})
        for state in self.state.values():
            state.update({name: v.tensor for name, v in state.items() if isinstance(v, _Codes)})


class Muon(_OwnOptimizer):
    """Momentum whose updates are orthogonalized, each matrix by one rank of the job.

    It takes matrices, and stacks of them such as experts. `lr`, `weight_decay`, `momentum`,
    `nesterov`, `eps`, `ns_steps` and `adjust_lr_fn` are as for `torch.optim.Muon`. Without
    `bfloat16`, the updates are sent and orthogonalized in the parameter's dtype. It sends the least
    if `fully_shard` was given `keep_matrices_whole=True`.
    """

    _FIELDS = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        bfloat16: bool = True,
    ) -> None:
        """Takes parameters or groups of them, as every optimizer does."""
        if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
            raise refuse(
                f"adjust_lr_fn is {adjust_lr_fn!r}; expected 'original' or 'match_rms_adamw'"
            )
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
        }
        defaults |= {"eps": eps, "ns_steps": ns_steps, "bfloat16": bfloat16}
        super().__init__(params, {**defaults, "adjust_lr_fn": adjust_lr_fn})

    def _take_step(self, parameters: list[torch.Tensor], states: Any, group: Any) -> Any:  # noqa: ANN401
        matches = group["adjust_lr_fn"] == "match_rms_adamw"
        return _C.step_muon(
            parameters, states, {"bfloat16": True, **group, "match_rms_adamw": matches}
        )
