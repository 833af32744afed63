"""How a job comes by shared memory, and what it does without."""

from pathlib import Path

import pytest
from running import read_until, run, started, torchrun_variables


def with_a_limit(limit, **options):
    """Only rank 1 has it."""
    script = f'[ "$RANK" = 0 ] || ulimit {limit}; exec probe backend'
    return run("fsdp-run", "-n", 2, "sh", "-c", script, **options)


def test_it_is_the_default_and_gives_the_weights_of_gloo():
    shared, gloo = (
        run("fsdp-run", "-n", 3, "probe", "backend", **choice)
        for choice in [{}, {"FSDP_BACKEND": "gloo"}]
    )
    assert shared.stdout.count("shm\n") == gloo.stdout.count("gloo\n") == 3
    assert sorted(shared.stdout.replace("shm", "gloo").split()) == sorted(gloo.stdout.split())
    assert shared.stderr == gloo.stderr == ""


@pytest.mark.parametrize("limit", ["-f 100000", "-v 1000000000"])
def test_where_one_rank_has_too_little_all_move_to_gloo(limit):
    result = with_a_limit(limit)
    assert result.stdout.count("gloo\n") == 2
    (notice,) = result.stderr.splitlines()
    assert f"because on rank 1, ulimit {limit[:2]} leaves too little shared memory" in notice


def test_a_job_that_insists_is_told_why_not():
    result = with_a_limit("-f 100000", status=1, FSDP_BACKEND="shm")
    assert "FSDP_BACKEND is shm, but on rank 1, ulimit -f" in result.stderr


def test_nothing_has_a_name_that_a_kill_would_leave_behind():
    with started(["probe", "busy", 0], torchrun_variables(2)) as ranks:
        read_until(ranks[0], "busy")
        maps = Path(f"/proc/{ranks[0].pid}/maps").read_text().splitlines()
    shared = {line.split(maxsplit=5)[-1] for line in maps if line.split()[1] == "rw-s"}
    assert sum(name.startswith("/memfd:libfsdp") for name in shared) >= 2
    assert all(name.endswith("(deleted)") for name in shared if name.startswith("/")), shared


def test_a_forked_child_is_kept_from_the_shards():
    output = run("fsdp-run", "-n", 2, "probe", "child", 1).stdout
    assert "used in a forked child" in output
    assert "rank 1 of 2" in output
