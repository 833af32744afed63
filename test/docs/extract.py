"""Writes the manual's C++ blocks to source files for the build: extract.py FOLDER

The guide's complete files are written as they are. Every other block becomes the body of a function
in fragments.cpp, where it can use the names that context.h declares.
"""

import re
import sys
from pathlib import Path

from pages import Block, guide_files, manual_blocks

INCLUDE = re.compile(r"^#include .*", re.MULTILINE)


def located(block: Block, code: str) -> str:
    """Makes the compiler report errors at the page's own lines."""
    return f'#line {block.line} "{block.page}"\n{code}'


def fragments_source(blocks: list[Block]) -> str:
    includes = [line for block in blocks for line in INCLUDE.findall(block.code)]
    parts = [*includes, '#include "context.h"', "namespace docs {"]
    for number, block in enumerate(blocks):
        body = located(block, INCLUDE.sub("", block.code))
        parts.append(f"int fragment_{number}() {{\n{body}return 0;\n}}")
    return "\n".join([*parts, "}\n"])


def main() -> None:
    files = guide_files()
    sources = {name: located(block, block.code) for name, block in files.items()}
    fragments = [block for block in manual_blocks("cpp") if block not in files.values()]
    sources["fragments.cpp"] = fragments_source(fragments)
    for name, text in sources.items():
        path = Path(sys.argv[1], name)
        # An unchanged file keeps its time, so that it isn't compiled again.
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
