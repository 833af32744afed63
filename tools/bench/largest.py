"""Finds the deepest GPT that trains under a cap on each rank's memory.

Run as a program, it is one rank of such a try: largest.py STORE_FILE fsdp2|libfsdp BLOCKS
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from contender import GLOO, MEBIBYTE

CAP_BYTES = 1536 * MEBIBYTE
WIDTH, TOKENS = 512, 16
BLOCK_PARAMETERS = 12 * WIDTH**2 + 13 * WIDTH
OUT_OF_MEMORY = ("alloc", "MemoryError", "out of memory")
# For each: its package, and the bytes a parameter that it can't do without.
ROWS = {"FSDP2 with AdamW": ("fsdp2", 16), "libfsdp with AdamW8bit in backward": ("libfsdp", 6)}


def train(store: str, library: str, blocks: int) -> None:
    """The cap is on the heap and private mappings, and comes on top of what the imports took."""
    import torch
    from gpt import VOCABULARY, Gpt
    from libraries import package_of, wrap
    from torch.distributed.device_mesh import init_device_mesh
    from worker import join_world

    package = package_of(library)
    join_world(store, "real", "cpu")
    mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
    windows = torch.randint(VOCABULARY, (1, TOKENS + 1))
    for depth in (1, blocks):  # The first starts all threads.
        with torch.device("meta"):
            model = Gpt(WIDTH, depth, TOKENS)
        wrap(library, model, mesh).to_empty(device="cpu")
        for parameter in model.parameters():
            parameter.detach().fill_(0.01)
        kind = package.optim.AdamW8bit if library == "libfsdp" else torch.optim.AdamW
        optimizer = kind(model.parameters())
        for _ in range(2):
            if library == "libfsdp":
                with package.step_in_backward(model, optimizer):
                    model(windows).backward()
            else:
                model(windows).backward()
                optimizer.step()
                optimizer.zero_grad()
        if depth == 1:
            status = Path("/proc/self/status").read_text().split()
            limit = 1024 * int(status[status.index("VmData:") + 1]) + CAP_BYTES
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    torch.distributed.barrier()


def fits(library: str, blocks: int, ranks: int) -> bool:
    """Shared memory would escape the cap, so the ranks use Gloo."""
    with tempfile.TemporaryDirectory() as folder:
        program = [sys.executable, __file__, f"{folder}/store", library, str(blocks)]
        result = subprocess.run(
            ["fsdp-run", "-n", str(ranks), *program],
            env=os.environ | GLOO | {"GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
            check=False,
        )
    if result.returncode != 0 and not any(word in result.stderr for word in OUT_OF_MEMORY):
        sys.exit(f"bench: {library} failed with {blocks} blocks:\n{result.stderr}")
    return result.returncode == 0


def find_largest(ranks: int) -> None:
    print(
        f"\n| Under {CAP_BYTES // MEBIBYTE} MiB a rank | Blocks that train | Blocks that don't"
        " | Million parameters | Ratio |\n" + "|---" * 5 + "|"
    )
    rival = 0
    for name, (library, least_bytes) in ROWS.items():
        low, high = 0, CAP_BYTES * ranks // (least_bytes * BLOCK_PARAMETERS) + 1
        while high - low > max(1, low // 30):
            middle = (low + high) // 2 if low else high * 3 // 4
            low, high = (middle, high) if fits(library, middle, ranks) else (low, middle)
        rival = rival or low
        size = low * BLOCK_PARAMETERS / 1e6
        print(f"| {name} | {low} | {high} | {size:.0f} | {low / rival:.2f}x |", flush=True)


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]))
