"""Runs a Python program with libfsdp in the place of FSDP2.

usage: python -m libfsdp SCRIPT [ARGUMENT...]
       python -m libfsdp -m MODULE [ARGUMENT...]
"""

import runpy
import sys
from pathlib import Path


def main() -> None:
    is_module = sys.argv[1:2] == ["-m"]
    sys.argv = sys.argv[1 + is_module :]
    if not sys.argv or sys.argv[0].startswith("-"):
        sys.exit(__doc__.strip())
    if not is_module and not Path(sys.argv[0]).exists():
        sys.exit(f"libfsdp: there is no file '{sys.argv[0]}'")
    from . import install  # It imports torch, which a usage error need not wait for.

    install()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)  # As `python SCRIPT` has it.
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
