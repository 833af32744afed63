"""The survivors of a rank that fails. Most have no launcher to stop them."""

import os
import signal
import subprocess

import pytest
from running import TIME_LIMIT, outcomes, run, started, torchrun_variables

LAST_SEEN = "it was last in step 3, computing with unit '1'"
BEYOND_PATIENCE = str(10 * TIME_LIMIT)


@pytest.fixture(params=["shm", "gloo"])
def each_backend(request, monkeypatch):
    monkeypatch.setenv("FSDP_BACKEND", request.param)


def survivors(fault, victim, timeout):
    with started(["probe", fault, victim], torchrun_variables(3, FSDP_TIMEOUT=timeout)) as ranks:
        results = outcomes(ranks[:victim] + ranks[victim + 1 :])
    assert [status for status, _ in results] == [1, 1], results
    return [output for _, output in results]


@pytest.mark.parametrize(
    ("fault", "victim", "words"),
    [
        ("kill", 0, f"rank 0 has died; {LAST_SEEN}"),
        ("orphan", 1, f"rank 1 has died; {LAST_SEEN}"),
        ("throw", 2, "rank 2 has exited with status 1; it was last in step 3"),
        ("stray", 1, "this step has left the fixed route"),
        ("leave", 2, "rank 0 is finishing backward, but rank 2 is exiting"),
        ("drop", 2, "rank 0 is finishing backward, but rank 2 is exiting"),
    ],
)
@pytest.mark.usefixtures("each_backend")
def test_a_rank_that_is_gone_is_named_without_the_timeout(fault, victim, words):
    for output in survivors(fault, victim, BEYOND_PATIENCE):
        assert words in output


@pytest.mark.parametrize(
    ("backend", "fault", "victim", "words"),
    [
        ("shm", "freeze", 0, ["rank 0 has been silent for", LAST_SEEN]),
        ("gloo", "freeze", 0, ["rank 0 has been silent for", LAST_SEEN]),
        ("shm", "busy", 1, ["rank 1 has been busy elsewhere for", LAST_SEEN]),
        ("shm", "absent", 1, ["rank 1 did not arrive"]),
    ],
)
def test_a_rank_that_stays_away_is_named_at_the_timeout(monkeypatch, backend, fault, victim, words):
    monkeypatch.setenv("FSDP_BACKEND", backend)
    for output in survivors(fault, victim, "6"):
        assert all(phrase in output for phrase in words), output


@pytest.mark.usefixtures("each_backend")
def test_ranks_that_have_left_main_serve_one_that_still_generates():
    alone = run("fsdp-run", "-n", 1, "probe", "generate", 0).stdout
    assert alone.startswith("generated ")
    assert run("fsdp-run", "-n", 3, "probe", "generate", 0).stdout == alone


def test_ranks_that_have_no_link_to_a_dead_one_name_it_too():
    """Beyond 32 ranks, each is linked to only some."""
    variables = torchrun_variables(35, FSDP_TIMEOUT=BEYOND_PATIENCE, OMP_NUM_THREADS="1")
    with started(["probe", "kill", 34], variables) as ranks:
        for status, output in outcomes(ranks[:-1]):
            assert status == 1
            assert f"rank 34 has died; {LAST_SEEN}" in output


def test_a_rank_that_works_on_alone_after_the_others_is_no_fault():
    assert run("fsdp-run", "-n", 2, "probe", "linger", 0, FSDP_TIMEOUT="4").stderr == ""


def test_rank_0_is_named_though_the_launcher_listens_for_it():
    result = run("fsdp-run", "-n", 2, "probe", "absent", 0, status=1, FSDP_TIMEOUT="1")
    assert "rank 0, which serves the store, did not answer" in result.stderr


def test_a_broken_socket_does_not_kill_but_a_broken_output_does():
    assert "rank 1 of 2" in run("fsdp-run", "-n", 2, "probe", "pipe", 1).stdout
    reader, writer = os.pipe()
    os.close(reader)
    job = subprocess.run(["fsdp-run", "-n", "2", "probe"], stdout=writer, timeout=TIME_LIMIT)
    os.close(writer)
    assert job.returncode == 128 + signal.SIGPIPE
