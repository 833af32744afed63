"""Fully sharded data-parallel training: the C++ engine, with FSDP2's interface.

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

#: For `find_package(fsdp)`.
cmake_prefix_path = str(Path(__file__).parent)


def include_paths() -> list[str]:
    """For a `torch.utils.cpp_extension` that includes `<fsdp/fsdp.h>`."""
    return [f"{cmake_prefix_path}/include"]


def link_flags() -> list[str]:
    """For the same, as `extra_ldflags`."""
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
