"""Times one Llama in three forms: exported, written in C++, and under the Python package."""

import argparse
import runpy
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from contender import Shape, launch
from steps import Run, print_beside_the_first, take_turns
from transformers import AutoModelForCausalLM, LlamaConfig, logging

HERE = Path(__file__).parent
QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
WRITTEN = "written in C++"
PROGRAMS = {
    WRITTEN: ["bench-llama", "written"],
    "exported": ["bench-llama", "exported"],
    "Python": [sys.executable, str(HERE / "llama_worker.py")],
}


def save_llama(shape: Shape, folder: Path) -> None:
    heads = shape.width // 16
    config = LlamaConfig.from_dict(
        {
            "vocab_size": 256,
            "hidden_size": shape.width,
            "intermediate_size": 3 * shape.width,
            "num_hidden_layers": shape.blocks,
            "num_attention_heads": heads,
            "num_key_value_heads": heads // 2,
        }
    )
    torch.manual_seed(0)
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    model.save_pretrained(folder)
    example = runpy.run_path(str(HERE.parents[1] / "examples/exported/export.py"))
    example["export_model"](model, folder / "model.pt2")


def compare_forms(name: str, shape: Shape, arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        save_llama(shape, Path(folder))
        rest = [arguments.device, folder, str(shape.tokens), str(shape.batch)]
        runs = {
            form: Run(launch(stack, form, [*program, *rest], arguments.ranks, QUIET))
            for form, program in PROGRAMS.items()
        }
        take_turns(list(runs.values()), shape, arguments.steps)
        print_beside_the_first(name, runs, arguments.device, lambda own, first: own / first)


def compare_exported(shapes: dict[str, Shape], arguments: argparse.Namespace) -> None:
    print(
        "\n| Shape | Llama | Step, ms: median (quartiles) | Time over the written one"
        " | Peak MiB a rank | Loss gap |\n" + "|---" * 6 + "|"
    )
    for name, shape in shapes.items():
        compare_forms(name, shape, arguments)
