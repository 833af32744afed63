"""The example GPT ends on the same weights, however it is interrupted."""

import os
import signal
import sys
from pathlib import Path

from running import children_of, latest_step, outcomes, read_until, run, started, wait_until
from soak import trainer, weights_in

STEPS = 300


def test_fsdp_run_restarts_after_a_kill_and_saves_on_sigterm(tmp_path):
    folder = tmp_path / "broken"
    job = ["fsdp-run", "-n", 2, "--max-restarts", 2, *trainer(folder, STEPS, every=70)]
    with started(job, [{}]) as (launcher,):
        wait_until(lambda: latest_step(folder), "it saved")
        os.kill(children_of(launcher.pid)[0], signal.SIGKILL)
        output = read_until(launcher, "resuming from")
        launcher.terminate()
        output += outcomes([launcher])[0][1]
    assert launcher.returncode == 128 + signal.SIGTERM
    assert "has died" in output
    assert output.count("fsdp-run: restart") == 1
    assert f"stopped by SIGTERM after step {latest_step(folder)}\n" in output
    assert latest_step(folder) < STEPS

    run(*job)
    run("fsdp-run", "-n", 2, *trainer(tmp_path / "unbroken", STEPS, every=STEPS))
    assert weights_in(folder) == weights_in(tmp_path / "unbroken")


def test_torchrun_restarts_two_hosts_after_a_kill_a_freeze_and_a_cut():
    output = run(sys.executable, Path(__file__).with_name("soak.py"), 3, time_limit=600).stdout
    assert "3 faults (1 kill, 1 freeze, 1 cut) left the weights as they are" in output
