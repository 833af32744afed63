"""Runs PyTorch's own tests of FSDP2 against libfsdp, on CPU ranks.

Each test passes, fails, or is left out because it uses a private name of FSDP2's or can't run here.
Some fail by design, so the exit status is 0 whenever the tests ran.
"""

import argparse
import os
import re
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import libfsdp
import torch
from cases import Case, read_cases
from forked import Outcome, run_on_ranks
from source import FOLDER, find_tests
from stand_ins import replace_harness


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/dev fsdp2-tests", description=__doc__)
    add = parser.add_argument
    add("source", type=Path, help=f"a folder or a tar archive of PyTorch's source, with {FOLDER}")
    add("-k", type=re.compile, default="", metavar="PATTERN", help="a regex for the tests' names")
    add("--fsdp2", action="store_true", help="run each test that fails on FSDP2 too, as a control")
    add("--seconds", type=float, default=120, help="the limit for each test (default: 120)")
    add("-v", "--verbose", action="store_true", help="show tracebacks and the ranks' output")
    return parser.parse_args()


def show(label: str, name: str, outcome: Outcome, verbose: bool) -> None:
    print(f"{label:9} {name}{': ' if outcome.reason else ''}{outcome.reason}", flush=True)
    if verbose and outcome.details:
        print(outcome.details, flush=True)


def judge(case: Case, arguments: argparse.Namespace) -> tuple[str, str | None]:
    """Returns the test's status with libfsdp, and with FSDP2 if that was run."""
    if case.obstacle:
        ours = Outcome("left out", case.obstacle)
    else:
        ours = run_on_ranks(case, libfsdp.install, arguments.seconds)
    show(ours.status, case.name, ours, arguments.verbose)
    if ours.status != "failed" or not arguments.fsdp2:
        return ours.status, None
    theirs = run_on_ranks(case, lambda: None, arguments.seconds)
    show("", f"on FSDP2, {theirs.status}", theirs, arguments.verbose)
    return ours.status, theirs.status


def main() -> None:
    arguments = parse_arguments()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    os.environ.setdefault("FSDP_BACKEND", "gloo")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # A pool of threads wouldn't survive the forks.
    with tempfile.TemporaryDirectory() as scratch:
        files = find_tests(arguments.source, Path(scratch))
        replace_harness()
        cases = [case for file in files for case in read_cases(file)]
        results = [judge(case, arguments) for case in cases if arguments.k.search(case.name)]
    if not results:
        raise SystemExit(f"none of the {len(cases)} tests matches '{arguments.k.pattern}'")
    ours, theirs = (Counter(column) for column in zip(*results, strict=True))
    print(f"\n{ours['passed']} passed, {ours['failed']} failed, {ours['left out']} left out")
    if arguments.fsdp2:
        print(f"Of those that failed, {theirs['failed']} fail on FSDP2 too.")


if __name__ == "__main__":
    main()
