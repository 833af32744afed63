"""Exports a Hugging Face causal language model, and a text's tokens, for train-exported.

The folder gets model.pt2, tokens, and the model's configuration and tokenizer.
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

sys.path.append(str(Path(__file__).parents[1] / "llama"))
from make_tokens import write_tokens


def export_model(model: PreTrainedModel, path: Path) -> None:
    """The graph takes any number of rows of any length, and its first result is the logits."""
    dynamic = torch.export.Dim.AUTO
    program = torch.export.export(
        model.train(),
        (torch.zeros(2, 7, dtype=torch.long),),
        {"use_cache": False},
        dynamic_shapes={"input_ids": {0: dynamic, 1: dynamic}, "use_cache": None},
    )
    torch.export.save(program, path)


def require_own_names(model: PreTrainedModel) -> None:
    """The trainer saves each tensor under the name that it has in the model."""
    state = model.state_dict()
    loaded = type(model).from_pretrained(None, config=model.config, state_dict=dict(state))
    for name, tensor in loaded.state_dict().items():
        if not torch.equal(tensor, state[name]):
            raise ValueError(
                f"transformers converts '{name}' as it loads it, so it would misread the result"
            )


def prepare(name: str, text: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty")
    write_tokens(name, [text], folder / "tokens")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    require_own_names(model)
    export_model(model, folder / "model.pt2")
    for part in (model.config, model.generation_config, AutoTokenizer.from_pretrained(name)):
        part.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("folder", type=Path, help="a new or empty one, for the result")
    arguments = parser.parse_args()
    try:
        prepare(arguments.model, arguments.text, arguments.folder)
    except (OSError, ValueError) as error:
        sys.exit(f"export: {error}")


if __name__ == "__main__":
    main()
