import signal
import sys
from pathlib import Path

import pytest
import torch
from running import run, run_by_hand
from safetensors.torch import load_file

JOB = [sys.executable, str(Path(__file__).with_name("job.py"))]
RANKS = [{"RANK": "0"}, {"RANK": "1"}]


def test_ctrl_c_ends_a_wait(tmp_path):
    ((status, output),) = run_by_hand([*JOB, "ctrl_c", tmp_path], RANKS, wait_for=1)
    assert "interrupted by Ctrl-C" in output
    assert output.splitlines()[-1].endswith("KeyboardInterrupt")
    assert status == -signal.SIGINT


@pytest.mark.parametrize("scenario", ["own_handler", "clean_exit"])
def test_a_job_ends_without_a_word(tmp_path, scenario):
    results = run_by_hand(
        [*JOB, scenario, tmp_path], [r | {"PYTHONWARNINGS": "ignore"} for r in RANKS]
    )
    assert results == [(0, ""), (0, "")]
    if scenario == "clean_exit":
        run("fsdp-ckpt", "verify", tmp_path / "saved")


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        ("frozen_peer", ["libfsdp.CommError", "after 6000 ms: rank 1 has been silent for"]),
        ("absent_peer", ["libfsdp.CommError", "rank 1 did not arrive"]),
        ("killed_peer", ["rank 1 has died; it was last in step 1, finishing backward"]),
    ],
)
def test_the_survivor_names_its_peer(tmp_path, scenario, words):
    ((status, output),) = run_by_hand([*JOB, scenario, tmp_path], RANKS, wait_for=1)
    assert status == 1
    assert all(phrase in output for phrase in words), output


def test_paths_that_differ_around_a_collective_of_the_programs_own(tmp_path):
    results = run_by_hand([*JOB, "own_collective", tmp_path], RANKS)
    assert [status for status, _ in results] == [1, 1]
    assert "rank 1 has been busy elsewhere for" in results[0][1]
    assert "rank 0 is in step 2, asking the others for unit '0'" in results[1][1]


def test_a_rank_that_raises_does_not_wait_for_the_others(tmp_path):
    results = run_by_hand([*JOB, "failing_peer", tmp_path], RANKS)
    assert [status for status, _ in results] == [1, 1]
    assert results[0][1].splitlines()[-1].endswith("ValueError: as planned")
    assert "rank 0 has exited with status 1" in results[1][1]


@pytest.mark.parametrize(
    ("scenario", "backend", "words"),
    [
        ("data_loader_workers", "shm", "collectives.wait before the fork"),
        ("data_loader_workers", "gloo", "collectives.wait before the fork"),
        ("array_in_a_child", "shm", "a forked child touched a sharded model's memory"),
    ],
)
def test_a_forked_child_reads_what_it_can_or_says_why_not(tmp_path, scenario, backend, words):
    ranks = [rank | {"FSDP_BACKEND": backend} for rank in RANKS]
    for status, output in run_by_hand([*JOB, scenario, tmp_path], ranks):
        assert status == 0, output
        assert words in output


def test_a_dry_run_on_the_fake_group(tmp_path):
    run(*JOB, "fake_group", tmp_path)
    assert "reduce unit '1'" in (tmp_path / "rank-5.json").read_text()


def test_without_a_process_group_it_joins_the_launchers_job():
    assert run("fsdp-run", "-n", 2, *JOB, "no_process_group").stdout.split() == ["2", "2"]


def test_a_checkpoint_moves_between_cpp_and_python(tmp_path):
    def saver(*words):
        run(
            "fsdp-run",
            "-n",
            3,
            "saver",
            *(w if w in ("step", "load", "save") else tmp_path / w for w in words),
        )

    def tensors(name):
        run("fsdp-ckpt", "merge", tmp_path / name, tmp_path / f"{name}.safetensors", "--all")
        found = load_file(tmp_path / f"{name}.safetensors")
        return {
            k: v.float() if k.endswith(".step") else v
            for k, v in found.items()
            if "libfsdp" not in k
        }

    saver("step", "save", "first", "step", "step", "save", "third")
    run("fsdp-run", "-n", 2, *JOB, "between_languages", tmp_path)
    saver("load", "second", "step", "save", "third-again")
    torch.testing.assert_close(tensors("first-again"), tensors("first"), rtol=0, atol=0)
    torch.testing.assert_close(third := tensors("third-again"), tensors("third"))
    assert third["state.mix.bias.step"] == 3


def test_the_annotations_import_without_torch():
    program = (
        "import sys, libfsdp.annotations as a; print(a.MANAGED_MODULE, 'torch' in sys.modules)"
    )
    assert run(sys.executable, "-c", program).stdout == "_is_fsdp_managed_module False\n"


def test_another_torch_gets_a_message(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.1.0'")
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import libfsdp"
    message = run(sys.executable, "-c", program, status=1).stderr
    assert f"built for torch {torch.__version__}, and this is torch 2.1.0" in message


PROGRAM = """
import sys, torch
from torch.distributed.fsdp import fully_shard
import beside
model = fully_shard(torch.nn.Linear(2, 2))
print(__name__, sys.argv[1:], beside.fully_shard is fully_shard, model.unit_table().count("Linear"))
"""


@pytest.mark.parametrize("start", [["train.py"], ["-m", "train"]])
def test_a_program_for_fsdp2_runs_on_us(tmp_path, monkeypatch, start):
    (tmp_path / "train.py").write_text(PROGRAM)
    (tmp_path / "beside.py").write_text(
        "from torch.distributed._composable.fsdp import fully_shard"
    )
    monkeypatch.chdir(tmp_path)
    output = run(sys.executable, "-m", "libfsdp", *start, "--lr", 1).stdout
    assert output == "__main__ ['--lr', '1'] True 1\n"
    assert (
        "no file 'absent.py'" in run(sys.executable, "-m", "libfsdp", "absent.py", status=1).stderr
    )


def test_only_install_replaces_fsdp2():
    program = """
import libfsdp, torch
from torch.distributed.fsdp import fully_shard
libfsdp.fully_shard(torch.nn.Linear(2, 2))
assert fully_shard is torch.distributed.fsdp.fully_shard is not libfsdp.fully_shard
libfsdp.install()
assert fully_shard is torch.distributed.fsdp.fully_shard is libfsdp.fully_shard
"""
    run(sys.executable, "-c", program)
