"""Checks that the includes in csrc point one way.

A file may include only those in its own folder, or in a folder that docs/architecture.md lists
below it. And no header may lead back to itself, counting the includes of its source file too.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "csrc"


def read_folders() -> list[str]:
    """From the top layer to the bottom one."""
    page = (ROOT / "docs/architecture.md").read_text()
    table = page[page.index("| Folder in `csrc` |") :].partition("\n\n")[0]
    return re.findall(r"(?m)^\| `([\w/]+)` \|", table)


def read_includes() -> Iterator[tuple[Path, Path]]:
    for file in sorted(SOURCE.rglob("*")):
        if file.suffix in (".h", ".cpp") and "gloo_stubs" not in file.parts:
            yield file.relative_to(SOURCE), file.relative_to(SOURCE)
            for name in re.findall(r'(?m)^#include "(.+)"', file.read_text()):
                yield file.relative_to(SOURCE), Path(name)


def find_faults() -> Iterator[str]:
    depths = {Path(folder): depth for depth, folder in enumerate(read_folders())}
    needs: dict[str, set[str]] = {}
    for file, included in read_includes():
        if included.parent not in depths:
            yield f"csrc/{included} is in no folder that docs/architecture.md lists"
        elif depths[included.parent] < depths.get(file.parent, 0):
            yield f"csrc/{file} includes {included}, which is in a higher layer"
        elif file.with_suffix("") != included.with_suffix(""):
            needs.setdefault(str(file.with_suffix("")), set()).add(str(included.with_suffix("")))
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        yield "these include one another: " + " -> ".join(reversed(error.args[1]))


if __name__ == "__main__":
    sys.exit("\n".join(dict.fromkeys(find_faults())) or 0)
