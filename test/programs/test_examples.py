import os
import re
from pathlib import Path

import pytest
from running import run

ROOT = Path(__file__).parents[2]
SMALL = ["--width", 32, "--blocks", 1, "--context", 16, "--sample-bytes", 30]
TEXT = "the café by the river opens at nine. " * 60


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def train(path, ranks=1, steps=2):
    return run("fsdp-run", "-n", ranks, "train-gpt", path, *SMALL, "--steps", steps).stdout


def test_the_minimal_program_learns():
    assert losses(run("fsdp-run", "-n", 2, "minimal").stdout)[-1] < 0.05


def test_the_gpt_learns_a_text_on_three_ranks(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    output = train(tmp_path / "text", ranks=3, steps=300)
    assert losses(output)[0] > 3
    assert float(re.search(r"held-out loss (\S+)", output)[1]) < 0.5
    assert re.search(r"\d+ tokens/s .* MiB a rank", output)
    assert "the " in output.split("sample:")[1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_gpt_reads_a_folder_and_other_encodings_alike(tmp_path, encoding):
    (tmp_path / "plain").write_text(TEXT, "utf-8")
    folder = tmp_path / "folder"
    (folder / "inner").mkdir(parents=True)
    (folder / "inner" / "text").write_text(TEXT, encoding)
    (folder / "picture").write_bytes(b"\x89PNG\0\0")
    (folder / ".hidden").write_text("not this")
    assert losses(train(folder)) == losses(train(tmp_path / "plain"))


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "can't read"), (b"short", "has 5 bytes"), (b"\0" * 999, "not text")],
)
def test_the_gpt_names_a_bad_text(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert message in run("train-gpt", tmp_path / "text", status=1).stderr


def test_the_gpt_explains_its_arguments_once():
    assert run("fsdp-run", "-n", 2, "train-gpt", "--help").stdout.count("--learning-rate") == 1
    assert "multiple of 32" in run("train-gpt", "--width", 40, status=2).stderr


def test_the_benchmark_agrees_with_fsdp2():
    bench = [os.environ["FSDP_PYTHON"], ROOT / "tools/bench/compare.py"]
    *libraries, votes = re.findall(r"\| smoke \| ([^|]+) \|", run(*bench, "smoke", "--few").stdout)
    assert libraries == ["FSDP2", "floor", "libfsdp", "libfsdp, Python"]
    assert votes == "2"


def test_the_mixture_of_experts_learns_alike_on_any_mesh(tmp_path):
    (tmp_path / "text").write_text(TEXT)

    def train_on(ranks, *options):
        sizes = ["--width", 32, "--blocks", 1, "--context", 16, "--experts", 6, "--steps", 30]
        return run("fsdp-run", "-n", ranks, "train-moe", tmp_path / "text", *sizes, *options).stdout

    # Each rank evens out the load of its own tokens, which one process can't imitate.
    alone = losses(train_on(1, "--balance", 0))
    assert alone[-1] < alone[0] - 1
    for ranks, expert_ranks in [(3, 3), (4, 2)]:
        output = train_on(ranks, "--balance", 0, "--expert-ranks", expert_ranks)
        assert losses(output) == pytest.approx(alone, abs=2e-4)
        load = [float(share) for share in output.split("block 0:")[1].split()]
        assert len(load) == 6
        assert sum(load) == pytest.approx(100, abs=0.4)
