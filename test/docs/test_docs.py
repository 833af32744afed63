"""Checks the manual's links and code. The build has already compiled its C++ blocks."""

import os
import re
import shutil
from pathlib import Path

import pytest
from pages import GUIDE, Block, Page, all_pages, guide_files, manual_blocks
from running import run

# extract.py takes the first, and the tests below the next four. The last two are not code.
LANGUAGES = {"cpp", "python", "sh", "cmake", "diff", "text", "mermaid"}


def test_no_block_escapes_the_checks() -> None:
    blocks = manual_blocks()
    unknown = [str(block) for block in blocks if block.language not in LANGUAGES]
    assert not unknown, f"mark these blocks with one of {sorted(LANGUAGES)}"
    others = [
        (block.page.name, block.language)
        for block in blocks
        if block.language in ("cmake", "diff") and block.page != GUIDE
    ]
    assert others == [("porting.md", "diff")]  # test/programs/test_gan.py checks that one.


@pytest.mark.parametrize("page", all_pages(), ids=lambda page: page.name)
def test_links_lead_somewhere(page: Path) -> None:
    def is_broken(link: str) -> bool:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return not target.exists() or (anchor != "" and anchor not in Page(target).anchors)

    relative = [link for link in Page(page).links if not re.match(r"\w+:", link)]
    assert not [link for link in relative if is_broken(link)]


@pytest.mark.parametrize("block", manual_blocks("sh"), ids=str)
def test_shell_blocks_parse(block: Block) -> None:
    run("bash", "-n", "-c", block.code)


def test_python_blocks_run(tmp_path: Path) -> None:
    if not (python := os.environ.get("FSDP_DOCS_PYTHON")):
        pytest.skip("this build has no Python extension")
    script = Path(__file__).with_name("run_python_blocks.py")
    output = run("fsdp-run", "-n", 2, python, script, tmp_path, GLOO_SOCKET_IFNAME="lo").stdout
    assert output.count("ran ") == 2 * len(manual_blocks("python"))


def test_the_guides_steps_lead_from_one_program_to_the_other() -> None:
    files = guide_files()
    program = files["plain.cpp"].code
    for step in (block for block in manual_blocks("diff") if block.page == GUIDE):
        lines = step.code.splitlines(keepends=True)
        before = "".join(line[1:] for line in lines if not line.startswith("+"))
        after = "".join(line[1:] for line in lines if not line.startswith("-"))
        assert program.count(before) == 1, f"{step} doesn't apply"
        program = program.replace(before, after)
    assert program == files["sharded.cpp"].code


def test_the_guides_cmake_project_configures(tmp_path: Path) -> None:
    """test/programs/test_package.py also builds such a project, which takes much longer."""
    (project,) = manual_blocks("cmake")
    (tmp_path / "CMakeLists.txt").write_text(project.code)
    (tmp_path / "train.cpp").touch()
    prefix = f"-DCMAKE_PREFIX_PATH={os.environ['FSDP_BUILD_DIR']}"
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", prefix)


def losses_of(*command: object) -> dict[int, float]:
    lines = re.findall(r"^epoch (\d+), loss (\S+)$", run(*command).stdout, re.MULTILINE)
    return {int(epoch): float(loss) for epoch, loss in lines}


def test_the_guides_programs_agree_and_resume(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    plain = losses_of("guide-plain")
    assert len(plain) == 5
    assert plain[4] < plain[0] / 2
    Path("model.pt").unlink()

    assert losses_of("fsdp-run", "-n", 3, "guide-sharded") == pytest.approx(plain, rel=1e-3)
    assert Path("model.pt").exists()
    assert sorted(os.listdir("run")) == ["epoch-3", "epoch-4"]

    shutil.rmtree("run/epoch-4")
    resumed = losses_of("fsdp-run", "-n", 2, "guide-sharded")
    assert resumed == pytest.approx({4: plain[4]}, rel=1e-3)
