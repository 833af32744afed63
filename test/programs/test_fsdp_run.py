import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from running import TIME_LIMIT, outcomes, read_until, run, started


def is_gone(pid):
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        try:
            if Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.01)
    return False


def test_gives_each_rank_its_place_and_its_arguments():
    script = 'echo "$RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR $*"'
    output = run("fsdp-run", "-n", 3, "sh", "-c", script, "sh", "-n", 7, "--help").stdout
    assert sorted(output.splitlines()) == [f"{r} {r} 3 127.0.0.1 -n 7 --help" for r in range(3)]


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_shares_the_cores(ranks):
    command = ["fsdp-run", "-n", ranks, "printenv", "OMP_NUM_THREADS"]
    share = max(1, len(os.sched_getaffinity(0)) // ranks)
    assert run(*command).stdout.split() == [str(share)] * ranks
    assert run(*command, OMP_NUM_THREADS="9").stdout.split() == ["9"] * ranks


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("exit 7", 7, "rank 1 exited with status 7"),
        ("kill -KILL $$", 137, "rank 1 was killed by signal 9"),
    ],
)
def test_stops_the_rest_and_names_the_rank_that_failed(fault, status, message):
    script = f'sleep 600 & echo $!; [ "$RANK" != 1 ] || {fault}; wait'
    result = run("fsdp-run", "-n", 3, "sh", "-c", script, status=status)
    assert message in result.stderr
    assert "rank 0" not in result.stderr
    assert [is_gone(pid) for pid in result.stdout.split()] == [True] * 3


@pytest.mark.parametrize(("allowed", "status"), [(1, 7), (5, 0)])
def test_restarts_until_the_job_succeeds_or_none_are_left(allowed, status):
    script = 'echo "$TORCHELASTIC_RESTART_COUNT"; [ "$TORCHELASTIC_RESTART_COUNT" = 2 ] || exit 7'
    result = run("fsdp-run", "-n", 2, "--max-restarts", allowed, "sh", "-c", script, status=status)
    assert result.stdout.split() == ["0", "0", "1", "1", "2", "2"][: 2 * (allowed + 1)]


def test_kills_a_rank_that_is_frozen_and_deaf_after_the_grace():
    script = 'trap "" TERM; [ "$RANK" = 0 ] || exit 7; echo $$; kill -STOP $$; sleep 600'
    result = run("fsdp-run", "-n", 2, "--grace", 1, "sh", "-c", script, status=7)
    assert "killing the ranks that did not stop" in result.stderr
    assert is_gone(result.stdout.strip())


def test_an_ignored_signal_stays_so_and_sigterm_spares_a_ranks_workers():
    worker = "(trap 'echo worker stopped' TERM; echo ready; sleep 600 & wait) &"
    script = f"trap 'sleep 0.5; echo saved; exit' TERM; {worker} wait"
    with started(["nohup", "fsdp-run", "-n", 1, "sh", "-c", script], [{}]) as (launcher,):
        read_until(launcher, "ready")
        launcher.send_signal(signal.SIGHUP)
        launcher.terminate()
        assert outcomes([launcher]) == [(128 + signal.SIGTERM, "saved\n")]


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_passes_on_a_signal_and_leaves_nothing_behind(sent):
    script = 'trap "echo caught; exit 0" INT TERM; echo $$; while :; do sleep 0.1; done'
    command = ["env", "--default-signal", "fsdp-run", "-n", "2", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        pids = [int(launcher.stdout.readline()) for _ in range(2)]
        launcher.send_signal(sent)
        output = launcher.communicate(timeout=TIME_LIMIT)[0]
    assert all(map(is_gone, pids))
    if sent != signal.SIGKILL:
        assert (output, launcher.returncode) == ("caught\n" * 2, 128 + sent)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-n", 2, "no-such-program"], 127, "can't run no-such-program"),
        (["-n", 2, "--max-restarts", -1, "true"], 2, "--max-restarts"),
        (["-n", 2], 2, "no program"),
        (["-n", 0, "true"], 2, "--ranks"),
        (["true"], 2, "--ranks is required"),
        (["-n", 2, "--nodes", 2, "true"], 2, "unknown option --nodes"),
    ],
)
def test_bad_arguments(arguments, status, message):
    assert message in run("fsdp-run", *arguments, status=status).stderr
