"""How each library takes the model, and its training step."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType

import torch
from gpt import Block, Gpt
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

MakeOptimizer = Callable[[Iterable[nn.Parameter]], Optimizer]


def package_of(library: str) -> ModuleType:
    names = {"libfsdp": "libfsdp", "deepspeed": "deepspeed", "ddp": "torch", "plain": "torch"}
    return importlib.import_module(names.get(library, "torch.distributed.fsdp"))


@dataclass
class Training:
    model: nn.Module
    optimizer: Optimizer

    def step(self, windows: torch.Tensor) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss: torch.Tensor = self.model(windows)
        torch.autograd.backward(loss)
        self.optimizer.step()
        return loss


class Idle(Optimizer):
    """Clears gradients, and does nothing else."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__(parameters, {})

    def step(self) -> None:  # type: ignore[override]
        pass


class DeepSpeedTraining(Training):
    def __init__(self, model: Gpt, make_optimizer: MakeOptimizer) -> None:
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0,
            "zero_optimization": {"stage": 3},
            "zero_allow_untested_optimizer": True,
        }
        self.engine, optimizer, *_ = package_of("deepspeed").initialize(
            model=model, optimizer=make_optimizer(model.parameters()), config=config
        )
        super().__init__(self.engine, optimizer)

    def step(self, windows: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = self.engine(windows)
        self.engine.backward(loss)
        self.engine.step()
        return loss


def wrap(library: str, model: Gpt, mesh: DeviceMesh, **options: bool) -> nn.Module:
    if library == "plain":
        return model.to(mesh.device_type)
    if library == "ddp":
        return nn.parallel.DistributedDataParallel(
            model.to(mesh.device_type), gradient_as_bucket_view=True
        )
    if library == "fsdp1":
        fsdp = package_of(library)
        wrapper: nn.Module = fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({Block}),
            device_id=torch.empty(0, device=mesh.device_type).device,
        )
        return wrapper
    fully_shard = package_of(library).fully_shard
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def prepare(library: str, model: Gpt, mesh: DeviceMesh, optimizer: str) -> Training:
    def make_optimizer(parameters: Iterable[nn.Parameter]) -> Optimizer:
        if optimizer == "none":
            return Idle(parameters)
        if optimizer.startswith("muon"):
            kind = package_of(library).optim.Muon if library == "libfsdp" else torch.optim.Muon
            muon: Optimizer = kind([p for p in model.blocks.parameters() if p.dim() == 2])
            return muon
        return torch.optim.AdamW(parameters, 1e-4, fused=optimizer == "fused" or None)

    if library == "deepspeed":
        return DeepSpeedTraining(model, make_optimizer)
    wrapped = wrap(
        library, model, mesh, **({"keep_matrices_whole": True} if optimizer == "muon-whole" else {})
    )
    return Training(wrapped, make_optimizer(wrapped.parameters()))
