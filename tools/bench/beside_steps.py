"""Times what a C++ program does between its steps, as a share of a step."""

import statistics
import tempfile
from contextlib import ExitStack

from contender import Shape, start

ROUNDS = 7
STEPS_A_SAVE = 10


def compare_clipping(name: str, shape: Shape, device: str, ranks: int) -> None:
    times: dict[str, list[float]] = {"step": [], "clip ours": [], "clip stock": []}
    with ExitStack() as stack:
        job = start(stack, "libfsdp", shape, device, ranks)
        for line in ["clip ours", "clip stock"] * 4 * ROUNDS:
            times["step"].append(job.ask("step")[0])
            times[line].append(job.ask(line)[0])
    step, ours, stock = (1e3 * statistics.median(each) for each in times.values())
    print(
        "\n| Shape | Step, ms | `fsdp::clip_grad_norm`, ms | LibTorch's, ms"
        " | The difference over a step |\n" + "|---" * 5 + "|\n"
        f"| {name} | {step:.1f} | {ours:.1f} | {stock:.1f} | {(stock - ours) / step:.1%} |"
    )


def time_saves_in_memory(name: str, shape: Shape, device: str, ranks: int) -> None:
    """Each rank is a host. Nothing runs meanwhile, so the copy to the next host counts in full."""
    rounds = []
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        memory = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        hosts = {"FSDP_HOST": "{rank}", "FSDP_MEMORY_DIR": memory}
        job = start(stack, "libfsdp", shape, device, ranks, variables=hosts)
        for _ in range(2 + ROUNDS):  # The first two allocate the slots.
            step = job.ask_in_a_row("step", 2)[-1][0]
            whole, blocking = job.ask(f"keep {folder}")
            rounds.append((step, max(blocking), whole))
    step, blocked, whole = (1e3 * statistics.median(each) for each in zip(*rounds[2:], strict=True))
    print(
        "\n| Shape | Step, ms | The call, ms | With the copy to the next host, ms"
        f" | That over {STEPS_A_SAVE} steps |\n" + "|---" * 5 + "|\n"
        f"| {name} | {step:.0f} | {blocked:.0f} | {whole:.0f} | {whole / STEPS_A_SAVE / step:.1%} |"
    )
