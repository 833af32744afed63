import os
import socket
import subprocess
from contextlib import ExitStack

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


def run_by_hand(command, environments, wait_for=None):
    """Starts a process for each environment. Returns the first `wait_for`'s status and output."""
    with ExitStack() as stack:
        processes = []
        for variables in environments:
            process = subprocess.Popen(
                command,
                env=os.environ | variables,
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        outputs = [process.communicate(timeout=TIME_LIMIT)[0] for process in processes[:wait_for]]
        return [(p.returncode, output) for p, output in zip(processes, outputs, strict=False)]
