"""The steps of `tools/dev gpu-check`. Each goes on after a failure, and lists it at the end."""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gpus

ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--rootdir={ROOT}"]
STEPS = ["cpp-1", "cpp-2", "cpp-3", "cpp-4", "python-2", "python-3", "python-4", "jobs", "bench"]


class Step:
    def __init__(self, name: str, seconds: float, skip: int) -> None:
        self.name, self.skip = name, skip
        self.deadline = time.monotonic() + seconds
        self.failures: list[str] = []

    def run(self, command: list[str], **variables: str) -> tuple[bool, str]:
        """Returns whether it passed in the time that is left, and its standard output."""
        with subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                output = process.communicate(timeout=self.deadline - time.monotonic())[0]
            except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
                os.killpg(process.pid, signal.SIGKILL)
                if isinstance(error, KeyboardInterrupt):
                    raise
                output = process.communicate()[0]
        print(re.sub(r"(?m)^Filters: .*\n", "", output), flush=True)  # It lists every case.
        return process.returncode == 0, output

    def run_suite(self, cases: list[str], command: Callable[[list[str]], list[str]]) -> None:
        """A failure leaves the ranks out of step, so a new job takes the cases after it."""
        done = self.skip
        if done >= len(cases):
            self.failures.append(f"there are only {len(cases)} cases")
        while done < len(cases):
            with tempfile.TemporaryDirectory() as progress:
                if self.run(command(cases[done:]), FSDP_TEST_PROGRESS=progress)[0]:
                    return
                lists = [path.read_text().splitlines() for path in Path(progress).iterdir()]
            begun = min(lists, key=len, default=[])
            if not begun:
                self.failures.append("the job did not reach its first case")
                return
            done += len(begun)
            if time.monotonic() >= self.deadline:
                self.failures.append(f"out of time in '{begun[-1]}'; go on with --skip {done - 1}")
                return
            self.failures.append(begun[-1] + (", or the exit" if done == len(cases) else ""))


def listed(command: list[str]) -> list[str]:
    return subprocess.check_output(command, cwd=ROOT, text=True).splitlines()


def check_cpp(step: Step, ranks: int) -> None:
    tags = "~[.]~[backend]~[cpu]"
    if gpus.KIND == "sim":
        tags += ",[ordering],[device],[gpu_cost]"
    cases = listed(["rank-tests", tags, "--list-tests", "--verbosity", "quiet"])[
        1:
    ]  # After "rank 0:".
    # A lone rank would otherwise never call NCCL.
    program = ["env", f"FSDP_STOCK_COLLECTIVES={int(ranks == 1)}", "rank-tests"]

    def command(left: list[str]) -> list[str]:
        names = ",".join(re.sub(r"([\\,\[\]*~\"])", r"\\\1", name) for name in left)
        return gpus.as_job([*program, names], ranks)

    step.run_suite(cases, command)


def check_python(step: Step, ranks: int) -> None:
    """Four ranks add only what needs a mesh of 2 x 2."""
    chosen = ["-m", "not cpu", *(["-k", "mesh or divergence"] if ranks == 4 else [])]
    collect = ["env", "RANK=0", f"WORLD_SIZE={ranks}", *PYTEST, "--collect-only", *chosen]
    cases = [
        line
        for line in listed(gpus.as_rank([*collect, "test/python/ranks"], 1))
        if line.startswith("test/") and "::" in line
    ]
    step.run_suite(cases, lambda left: gpus.as_job([*PYTEST, "--exitfirst", *left], ranks))


def check_jobs(step: Step) -> None:
    paths = f"pythonpath={ROOT / 'test/programs'} {ROOT / 'tools/gpu'}"
    passed, output = step.run([*PYTEST, "-o", paths, "test/gpu/test_jobs.py"])
    if not passed:
        step.failures += re.findall(r"(?m)^(?:FAILED|ERROR) (\S+)", output) or ["out of time"]


def missed_targets(table: str) -> list[str]:
    """On one GPU the floor is the unsharded model."""
    rows = {}
    for line in table.splitlines():
        if len(cells := [cell.strip() for cell in line.split("|")[1:-1]]) > 6 and "(" in cells[2]:
            rows[cells[0], cells[1]] = cells
    missed = []
    for (shape, name), cells in rows.items():
        if name.startswith("libfsdp"):
            speed, over_floor = (float(cell.rstrip("x")) for cell in cells[3:5])
            if speed <= 1 or int(cells[5]) >= int(rows[shape, "FSDP2"][5]):
                missed.append(f"{name} on {shape} takes no less time or memory than FSDP2")
            if (shape, name) == ("large", "libfsdp") and over_floor > 1.02:
                missed.append(f"the large step takes {over_floor} times the unsharded one")
    return missed if rows else ["there is no table"]


def check_bench(step: Step) -> None:
    """The test device's times mean nothing, so there a missed target is only printed."""
    is_real = gpus.KIND == "cuda"
    for ranks in sorted({1, gpus.count()}) if is_real else [1]:
        options = ["--device", gpus.KIND, "--ranks", ranks]
        shapes = ["tiny", "large"] if is_real else ["smoke"]
        command = [sys.executable, "tools/bench/compare.py", *options, *shapes]
        passed, table = step.run(gpus.as_rank(command, ranks))
        missed = missed_targets(table) if passed and ranks == 1 else []
        print(*(f"missed: {each}" for each in missed), sep="\n")
        if not passed:
            step.failures.append(f"the benchmark on {ranks} GPU(s)")
        elif is_real:
            step.failures += missed


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev gpu-check")
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of {', '.join(STEPS)}")
    parser.add_argument("--seconds", type=float, default=540, help="the limit for each step")
    parser.add_argument("--skip", type=int, default=0, help="cases of a suite to leave out")
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - set(STEPS):
        parser.error(f"unknown step {min(unknown)}; choose from pack, build, {', '.join(STEPS)}")

    summary, failed = [], False
    for name in arguments.steps or STEPS:
        print(f"gpu-check: {name} on {gpus.KIND}", flush=True)
        start, step = time.monotonic(), Step(name, arguments.seconds, arguments.skip)
        kind, _, ranks = name.partition("-")
        try:
            if ranks:
                (check_cpp if kind == "cpp" else check_python)(step, int(ranks))
            else:
                (check_jobs if kind == "jobs" else check_bench)(step)
        except subprocess.CalledProcessError as error:
            step.failures.append(f"its cases could not be listed:\n{error.output}")
        outcome = "FAILED" if step.failures else "passed"
        heading = f"{name}: {outcome} in {time.monotonic() - start:.0f} s"
        summary.append("\n  ".join([heading, *step.failures]))
        print(summary[-1], flush=True)
        failed |= bool(step.failures)
    if len(summary) > 1:
        print("\nAll steps:", *summary, sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
