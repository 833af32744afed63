"""Jobs on several hosts."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from running import outcomes, read_until, run, run_by_hand, started, torchrun_variables
from soak import trainer, weights_in

STEPS = 140


def on_hosts(*sizes, memory=None):
    hosts = [str(host) for host, size in enumerate(sizes) for _ in range(size)]
    job = torchrun_variables(len(hosts), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    for variables, host in zip(job, hosts, strict=True):
        variables["FSDP_HOST"] = host
        if memory:
            (memory / host).mkdir(parents=True, exist_ok=True)
            variables["FSDP_MEMORY_DIR"] = str(memory / host)
    return job


def test_a_quarter_of_the_bytes_cross_between_two_hosts_of_four():
    output = run(sys.executable, Path(__file__).with_name("wire.py"), "gloo", "shm").stdout
    flat, flat_sum, two_level, two_level_sum = map(int, output.split())
    assert 0.24 < two_level / flat < 0.27
    assert abs(two_level_sum - flat_sum) <= 1e-4 * abs(flat_sum) + 1


def test_hosts_of_three_and_five_train_as_one_process():
    result = run("probe").stdout.split()[-1]
    expected = [(0, f"shm+gloo\nrank {rank} of 8: {result}\n") for rank in range(8)]
    assert run_by_hand(["probe", "backend"], on_hosts(3, 5)) == expected


def test_a_dead_rank_is_named_on_both_hosts():
    for status, output in run_by_hand(["probe", "kill", 3], on_hosts(2, 2))[:3]:
        assert status == 1
        assert "rank 3 has died" in output


@pytest.mark.parametrize("saves_again", [True, False])
def test_a_job_that_loses_a_host_resumes_from_memory(tmp_path, saves_again):
    memory, folder = tmp_path / "memory", tmp_path / "broken"
    command = [*trainer(folder, STEPS, every=STEPS), "--memory-every", 3]
    with started(command, on_hosts(2, 1, memory=memory)) as ranks:
        read_until(ranks[0], f"20/{STEPS}")
        for rank in ranks[:2]:
            os.kill(rank.pid, signal.SIGKILL)
        outcomes(ranks)
    shutil.rmtree(memory / "0")
    assert not list(folder.glob("step-*"))

    results = run_by_hand(command if saves_again else command[:-2], on_hosts(2, 1, memory=memory))
    assert [status for status, _ in results] == [0, 0, 0], results
    assert " in memory, which 3 rank(s) saved" in results[0][1]
    assert not list(memory.glob("*/*"))
    assert os.listdir(folder) == [f"step-{STEPS}"]
    run_by_hand(trainer(tmp_path / "unbroken", STEPS, every=STEPS), on_hosts(2, 1))
    assert weights_in(folder) == weights_in(tmp_path / "unbroken")
