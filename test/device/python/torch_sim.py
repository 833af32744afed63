"""`torch.sim`: for the test device, what `torch.cuda` is for CUDA. Its backend is "nccl_sim"."""

import sys
from contextlib import contextmanager

import _torch_sim
import torch

current_device, device_count = _torch_sim.current_device, _torch_sim.device_count
set_capturing, take_faults = _torch_sim.set_capturing, _torch_sim.take_faults
_initialized = False


def install():
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", sys.modules[__name__])
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.distributed.Backend.register_backend(
        "nccl_sim", _torch_sim.create_backend, devices=["sim"]
    )


def _lazy_init():
    global _initialized
    _initialized = True


def is_initialized():
    return _initialized


def is_available():
    return True


def _is_in_bad_fork():
    return False


def _device(device):
    return torch.device("sim", device) if isinstance(device, int) else torch.device(device or "sim")


def set_device(device):
    _lazy_init()
    torch.accelerator.set_device_index(device)


def device(device):
    return torch.accelerator.device_index(_device(device).index)


def synchronize(device=None):
    torch.accelerator.synchronize(device)


def current_stream(device=None):
    return torch.accelerator.current_stream(device)


def Stream(device=None, priority=0):
    return torch.Stream(_device(device), priority=priority)


def Event():
    return torch.Event("sim")


@contextmanager
def stream(chosen):
    before = current_stream()
    torch.accelerator.set_stream(chosen or before)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def manual_seed_all(seed):
    for index in range(device_count()):
        _torch_sim.default_generator(_device(index)).manual_seed(seed)


def get_rng_state(device=None):
    return _torch_sim.default_generator(_device(device)).get_state()


def set_rng_state(state, device=None):
    _torch_sim.default_generator(_device(device)).set_state(state)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]
