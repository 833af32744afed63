"""Fully sharded data-parallel training: a C++ engine with FSDP2's interface.

Look first at `fully_shard` and `save_checkpoint`. These terms are used throughout:

- A *rank* is one process of the job, and a *world* is the ranks that train together. A `world`
  argument defaults to the result of `init()`.
- A *unit* is a set of parameters that are all-gathered together, and whose gradients are reduced
  together. Each `fully_shard` call makes one, and an auto-wrap policy makes more.
- A *shard* is a parameter of a sharded model. It reports its whole shape, but stores only this
  rank's *rows*, which are a range of dim 0.
- A *plain* tensor or model is an ordinary one, which is not sharded.
- *Extra state* is whatever an object's `state_dict()` holds besides parameters, buffers and
  per-parameter optimizer state, such as the result of `get_extra_state`.

Where every rank must call a function, the ranks must make those calls in the same order. If they
don't, each raises `UsageError`, as it does for an invalid argument. Any call that communicates
raises `CommError` if another rank has died or doesn't answer in time. A `Path` argument is a string
or any path-like object.

The engine loads on first use, so `libfsdp.annotations` needs neither it nor torch.
"""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from . import _build, _torch_install
from . import annotations as annotations

__version__ = _build.VERSION

if _torch_install.version() != _build.TORCH_VERSION:
    raise ImportError(
        f"libfsdp was built for torch {_build.TORCH_VERSION}, and this is torch "
        f"{_torch_install.version()}. Build it again, with pip install --no-build-isolation "
        "--no-cache-dir --force-reinstall --no-deps."
    )

#: The folder to add to `CMAKE_PREFIX_PATH`, so that CMake's `find_package(fsdp)` succeeds.
cmake_prefix_path = str(Path(__file__).parent)


def include_paths() -> list[str]:
    """Returns the `extra_include_paths` for a `torch.utils.cpp_extension` that uses libfsdp."""
    return [f"{cmake_prefix_path}/include"]


def link_flags() -> list[str]:
    """Returns the `extra_ldflags` for a `torch.utils.cpp_extension` that uses libfsdp."""
    return [f"-L{cmake_prefix_path}/lib", f"-Wl,-rpath,{cmake_prefix_path}/lib", "-lfsdp"]


if TYPE_CHECKING:
    from ._exports import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name.startswith("_") and name != "__all__":
            raise AttributeError(name)  # `from . import` goes on to look for a module.
        exports = importlib.import_module("._exports", __name__)
        globals().update({each: getattr(exports, each) for each in exports.__all__})
        if name != "__all__" and name not in exports.__all__:
            raise AttributeError(f"module 'libfsdp' has no attribute '{name}'")
        return getattr(exports, name)

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
