"""Reads the code blocks, headings and links of the repository's Markdown pages."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GUIDE = ROOT / "docs/guide.md"

FENCE = re.compile(r"(?P<indent>[ >]*)(?P<marks>`{3,}|~{3,})\s*(?P<language>[^`]*)")


@dataclass(frozen=True)
class Block:
    page: Path
    line: int  # Of its first line of code.
    section: str  # The anchor of the heading above it.
    language: str
    code: str

    def __str__(self) -> str:
        return f"{self.page.relative_to(ROOT)}:{self.line}"


class Page:
    def __init__(self, path: Path) -> None:
        self.blocks: list[Block] = []
        self.anchors: list[str] = []
        self._headings: Counter[str] = Counter()
        prose = []
        lines = enumerate(path.read_text(encoding="utf-8").splitlines(), 1)
        for number, line in lines:
            if fence := FENCE.fullmatch(line):
                code = ""
                for _, inner in lines:
                    if inner.strip(" >") == fence["marks"]:
                        break
                    code += inner.removeprefix(fence["indent"]) + "\n"
                else:
                    raise ValueError(f"{path}:{number}: this code block is never closed")
                section = self.anchors[-1] if self.anchors else ""
                self.blocks.append(Block(path, number + 1, section, fence["language"], code))
                continue
            if heading := re.fullmatch(r"#+ (.*)", line):
                self._add_anchor(heading[1])
            prose.append(re.sub(r"`[^`]*`", "code", line))
        self.links: list[str] = re.findall(r"\]\(([^)\s]+)[^)]*\)", "\n".join(prose))

    def _add_anchor(self, heading: str) -> None:
        """Spells it as GitHub does, which numbers repeated headings."""
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        earlier = self._headings[anchor]
        self._headings[anchor] += 1
        self.anchors.append(f"{anchor}-{earlier}" if earlier else anchor)


def all_pages() -> list[Path]:
    return sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def manual_blocks(language: str | None = None) -> list[Block]:
    """Leaves out the reference pages, whose blocks are declarations copied from the source."""
    docs = sorted(path for path in ROOT.glob("docs/*.md") if not path.name.startswith("reference"))
    blocks = [block for path in [ROOT / "README.md", *docs] for block in Page(path).blocks]
    return [block for block in blocks if language in (None, block.language)]


def guide_files() -> dict[str, Block]:
    """The tutorial's complete files. Each of them begins with its name in a comment."""
    blocks = [each for each in Page(GUIDE).blocks if re.match(r"// \w+\.(h|cpp)\n", each.code)]
    names = [block.code.split()[1] for block in blocks]
    if names != ["model.h", "train.cpp", "train.cpp"]:
        raise ValueError(f"{GUIDE}: expected model.h and two forms of train.cpp, found {names}")
    return dict(zip(["model.h", "plain.cpp", "sharded.cpp"], blocks, strict=True))
