"""Finds the installed torch without importing it. The build runs this file too."""

import importlib.util
import runpy
import sys


def folder() -> str:
    spec = importlib.util.find_spec("torch")
    if spec is None or not spec.submodule_search_locations:
        raise ImportError(
            "libfsdp needs torch. Install that first, and then libfsdp with "
            "pip install --no-build-isolation."
        )
    return spec.submodule_search_locations[0]


def version() -> str:
    if "torch" in sys.modules:
        return str(sys.modules["torch"].__version__)
    return str(runpy.run_path(f"{folder()}/version.py")["__version__"])


if __name__ == "__main__":
    print(version() if sys.argv[1] == "version" else folder())
