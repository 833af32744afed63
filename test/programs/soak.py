"""soak.py FAULTS [SEED]: kills, freezes and cuts off the ranks of a job that torchrun restarts.

The job is the example GPT on three ranks, over two hosts.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from namespaces import ADDRESSES, make_hosts, start_apart
from running import TIME_LIMIT, children_of, latest_step, run, wait_until

RANKS_ON = [1, 2]
STEPS_A_FAULT = 60
WORDS = {"kill": "has died", "freeze": "has been silent", "cut": "has been silent"}


def trainer(folder, steps, every):
    text = folder.with_name("text")
    text.write_text("the mill by the river opens at nine. " * 60)
    size = ["--width", 32, "--blocks", 2, "--context", 16, "--batch", 6, "--sample-bytes", 1]
    saving = ["--checkpoint-dir", folder, "--checkpoint-every", every]
    return ["train-gpt", text, *size, "--steps", steps, *saving]


def weights_in(folder):
    merged = folder.with_suffix(".safetensors")
    run("fsdp-ckpt", "merge", folder / f"step-{latest_step(folder)}", merged)
    return merged.read_bytes()


def start_agent(host, number, command, log):
    torchrun = [os.environ["FSDP_PYTHON"], "-m", "torch.distributed.run", "--no-python"]
    place = ["--nnodes=2", f"--nproc-per-node={RANKS_ON[number]}", "--max-restarts=1000"]
    meeting = [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={ADDRESSES[0]}:29400",
        f"--rdzv-conf=is_host={int(number == 0)}",
        f"--local-addr={ADDRESSES[number]}",
    ]
    words = map(str, [*host, *torchrun, *place, *meeting, *command])
    return subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | {"FSDP_TIMEOUT": "4"})


def live_ranks(agents):
    """By process. One that has ended has no environment."""
    ranks = {}
    for pid in (child for agent in agents for child in children_of(agent.pid)):
        with suppress(OSError):
            variables = Path(f"/proc/{pid}/environ").read_text().split("\0")
            ranks.update((pid, int(each[5:])) for each in variables if each.startswith("RANK="))
    return ranks


def wait_for_progress(agents, folder):
    """Returns the ranks, once the same three have been there for two more checkpoints."""
    ranks, seen = {}, set()

    def has_moved():
        nonlocal ranks, seen
        assert all(agent.poll() is None for agent in agents), "the job ended early"
        if (now := live_ranks(agents)) != ranks:
            ranks, seen = now, set()
        seen.add(latest_step(folder))
        return len(ranks) == sum(RANKS_ON) and len(seen) > 2

    wait_until(has_moved, "the job moved on")
    return ranks


def commit(fault, victim, ranks, agents):
    if fault == "cut":
        run("ip", "link", "set", "wire", "down")
    else:
        os.kill(victim, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    others = set(ranks) - {victim}
    wait_until(lambda: not others & set(live_ranks(agents)), "the survivors stopped")
    if fault == "cut":
        run("ip", "link", "set", "wire", "up")
    with suppress(ProcessLookupError):
        os.kill(victim, signal.SIGKILL if fault == "freeze" else 0)  # torchrun would take 30 s.


def soak(faults, dice, root):
    steps, folder = STEPS_A_FAULT * (faults + 1), root / "broken"
    kinds = [list(WORDS)[i % len(WORDS)] for i in range(faults)]
    with (root / "log").open("a") as log, (root / "log").open(errors="replace") as news:
        command = trainer(folder, steps, every=4)
        agents = [start_agent(host, n, command, log) for n, host in enumerate(make_hosts())]
        for fault in dice.sample(kinds, faults):
            ranks = wait_for_progress(agents, folder)
            victim = dice.choice(sorted(ranks))
            time.sleep(dice.uniform(0, 0.05))
            news.read()
            commit(fault, victim, ranks, agents)
            assert f"rank {ranks[victim]} {WORDS[fault]}" in news.read(), (fault, ranks[victim])
        assert [agent.wait(TIME_LIMIT) for agent in agents] == [0, 0]
    left = {path.read_text() for path in Path("/proc").glob("[0-9]*/comm")}
    assert "train-gpt\n" not in left
    assert "libfsdp" not in str(os.listdir("/dev/shm"))
    # The order of a sum depends on which ranks share a host.
    as_before = ["sh", "-c", f'FSDP_HOST=$((RANK >= {RANKS_ON[0]})) exec "$@"', "-"]
    unbroken = trainer(root / "unbroken", steps, every=steps)
    run("fsdp-run", "-n", sum(RANKS_ON), *as_before, *unbroken, GLOO_SOCKET_IFNAME="lo")
    assert weights_in(folder) == weights_in(root / "unbroken"), "the weights differ"
    counts = ", ".join(f"{count} {kind}" for kind, count in Counter(kinds).items())
    print(f"{faults} faults ({counts}) left the weights as they are after {steps} unbroken steps")


def main():
    start_apart()
    with tempfile.TemporaryDirectory() as root:
        try:
            soak(int(sys.argv[1]), random.Random(sys.argv[2] if sys.argv[2:] else 0), Path(root))
        except BaseException:
            print(Path(root, "log").read_text(errors="replace")[-20_000:], file=sys.stderr)
            raise


if __name__ == "__main__":
    main()
