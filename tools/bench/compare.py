"""Compares libfsdp with PyTorch's FSDP2 and others, on one GPT in several shapes."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

from beside_steps import compare_clipping, time_saves_in_memory
from capped import train_under_a_cap
from chart import draw
from checkpoints import compare_checkpoints
from contender import Shape, StoppedEarlyError
from drop_in import compare_drop_in
from imagined import compare_overhead, compare_overlap
from largest import find_largest
from moe import compare_experts
from muon import compare_muon
from scale import show_growth
from steps import compare_steps

SHAPES = {
    "tiny": Shape(64, 48, 16, steps=20, burst=3),
    "small": Shape(256, 4, 64),
    "medium": Shape(512, 12, 128),
    "wide": Shape(1024, 12, 64, steps=12),
    "large": Shape(2048, 20, 1024, batch=2, steps=10),
    "moe": Shape(128, 2, 64, batch=8),
    "thin": Shape(32, 48, 4, steps=30, burst=5),
    "smoke": Shape(32, 2, 8, steps=3),
}
PARTS = {
    "step": "a training step under each library",
    "overlap": "a step behind a slow link",
    "overhead": "the host's time for a unit, on c10d's fake group",
    "clip": "LibTorch's clipping of gradients beside ours",
    "scale": "the growth with the number of ranks, and of units",
    "plans": "Llama 3 on up to 4,096 ranks",
    "checkpoints": "saves and loads, in TMPDIR",
    "in-memory": "a checkpoint in the hosts' memory",
    "drop-in": "torch.distributed.checkpoint and whole weights, from Python",
    "exported": "a Llama from torch.export, beside the same in C++ and in Python",
    "moe": "a mixture of experts with expert parallelism, from Python",
    "muon": "a step of Muon",
    "quality": "the loss under 8-bit state and quantized collectives",
    "largest": "the largest model under a cap on memory",
    "capped": "a model that one process can't hold",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/dev bench",
        description=__doc__,
        epilog="Without a part it runs them all, or with a shape, just --step.",
    )
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of {', '.join(SHAPES)}")
    for part, text in PARTS.items():
        parser.add_argument(f"--{part}", dest="parts", action="append_const", const=part, help=text)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda", "sim"], default="cpu")
    parser.add_argument("--steps", type=int, help="timed turns, after the warm-up")
    parser.add_argument("--optimizer", choices=["fused", "stock"], default="fused")
    parser.add_argument("--few", action="store_true", help="only FSDP2, the floor and libfsdp")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the steps as SVG or PNG")
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - set(SHAPES):
        parser.error(f"unknown shape {min(unknown)}; choose from {', '.join(SHAPES)}")
    if arguments.ranks < 1 or (arguments.steps is not None and arguments.steps <= 1):
        parser.error("expected at least 1 rank and 2 steps")
    return arguments


def main() -> None:
    arguments = parse()
    parts = arguments.parts or (["step"] if arguments.shapes else PARTS)

    def shapes_for(part: str, *defaults: str) -> dict[str, Shape]:
        return {name: SHAPES[name] for name in arguments.shapes or defaults if part in parts}

    if shapes := shapes_for("step", "tiny", "medium", "wide"):
        seconds = compare_steps(shapes, arguments)
        if arguments.chart:
            draw(seconds, arguments.chart)
    for name, shape in shapes_for("overlap", "medium").items():
        compare_overlap(name, shape, arguments.steps)
    for shape in shapes_for("overhead", "thin").values():
        compare_overhead(shape, arguments.steps)
    for name, shape in shapes_for("clip", "tiny").items():
        compare_clipping(name, shape, arguments.device, arguments.ranks)
    if "scale" in parts and arguments.device == "cpu":
        show_growth()
    if "plans" in parts:
        importlib.import_module("plans").plan_llamas()  # Few parts need torch in this process.
    for name, shape in shapes_for("checkpoints", "wide").items():
        compare_checkpoints(name, shape, arguments.device, arguments.ranks)
    for name, shape in shapes_for("in-memory", "medium").items():
        time_saves_in_memory(name, shape, arguments.device, arguments.ranks)
    for name, shape in shapes_for("drop-in", "medium").items():
        compare_drop_in(name, shape, arguments.device, arguments.ranks)
    if shapes := shapes_for("exported", "tiny", "medium"):
        importlib.import_module("exported").compare_exported(shapes, arguments)
    if shapes := shapes_for("moe", "moe"):
        compare_experts(shapes, arguments)
    for name, shape in shapes_for("muon", "small").items():
        compare_muon(name, shape, arguments.device, arguments.ranks)
    if "quality" in parts:
        program = [sys.executable, str(Path(__file__).with_name("quality.py"))]
        subprocess.run(["fsdp-run", "-n", str(arguments.ranks), *program], check=True)
    if "largest" in parts and arguments.device == "cpu":
        find_largest(arguments.ranks)
    if "capped" in parts and arguments.device == "cpu":
        train_under_a_cap()


if __name__ == "__main__":
    try:
        main()
    except StoppedEarlyError as error:
        sys.exit(f"bench: {error}")
