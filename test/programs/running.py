import os
import re
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

TIME_LIMIT = 300


def run(*command, status=0, time_limit=TIME_LIMIT, **variables):
    result = subprocess.run(
        list(map(str, command)),
        env=os.environ | variables,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=time_limit,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun_variables(ranks, **more):
    store = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [store | more | {"RANK": str(rank)} for rank in range(ranks)]


@contextmanager
def started(command, environments):
    """A process for each environment. They are killed at the end, and their input is closed."""
    with ExitStack() as stack:
        processes = []
        for variables in environments:
            process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.PIPE,
                env=os.environ | variables,
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def outcomes(processes):
    outputs = [process.communicate(timeout=TIME_LIMIT)[0] for process in processes]
    return [(p.returncode, output) for p, output in zip(processes, outputs, strict=True)]


def run_by_hand(command, environments, wait_for=None):
    """Returns the status and output of the first `wait_for` processes."""
    with started(command, environments) as processes:
        return outcomes(processes[:wait_for])


def read_until(process, words):
    """Reads no further than the line that has them."""
    output = b""
    while words.encode() not in output or not output.endswith(b"\n"):
        output += (letter := os.read(process.stdout.fileno(), 1))
        assert letter, output.decode()
    return output.decode()


def wait_until(condition, what):
    deadline = time.monotonic() + TIME_LIMIT
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.005)
    return result


def latest_step(folder):
    """Of the checkpoints that an example trainer has committed there, or 0."""
    names = os.listdir(folder) if folder.exists() else []
    saved = [name for name in names if (folder / name / "manifest.json").exists()]
    return max((int(name[5:]) for name in saved if re.fullmatch(r"step-\d+", name)), default=0)


def children_of(pid):
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += map(int, path.read_text().split())
    return found
