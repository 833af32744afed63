"""Makes train-llama's token file from text files, with the model's own tokenizer.

The file is little-endian 32-bit tokens. Each text ends with the tokenizer's end-of-text token.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer, PreTrainedTokenizerBase

# A tokenizer needs about a hundred times its input's size, so a long text goes in runs of lines.
CHARACTERS_AT_ONCE = 1 << 20


def tokens_of(path: Path, tokenizer: PreTrainedTokenizerBase) -> Iterator[list[int]]:
    with path.open(encoding="utf-8-sig") as text:
        first = True
        while lines := text.readlines(CHARACTERS_AT_ONCE):
            yield tokenizer("".join(lines), add_special_tokens=first, verbose=False)["input_ids"]
            first = False
    if not first and isinstance(end := tokenizer.eos_token_id, int):
        yield [end]


def write_tokens(model: str, texts: list[Path], output: Path) -> int:
    try:
        tokenizer = AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise ValueError(f"{model} has no tokenizer: {error}") from error
    draft, count = output.with_name(f".{output.name}.draft"), 0
    try:
        with draft.open("wb") as file:
            for path in texts:
                try:
                    for tokens in tokens_of(path, tokenizer):
                        count += file.write(np.array(tokens, dtype="<i4").tobytes()) // 4
                except UnicodeDecodeError as error:
                    raise ValueError(f"{path} is not UTF-8 text: {error}") from error
        if count == 0:
            raise ValueError("the texts are empty")
        draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the folder that train-llama will get")
    parser.add_argument("texts", type=Path, nargs="+", help="UTF-8 files")
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()
    if any(text.resolve() == arguments.output.resolve() for text in arguments.texts):
        parser.error(f"the output {arguments.output} is one of the texts")
    try:
        count = write_tokens(arguments.model, arguments.texts, arguments.output)
    except (OSError, ValueError) as error:
        sys.exit(f"make_tokens: {error}")
    print(f"{count} tokens in {arguments.output}")


if __name__ == "__main__":
    main()
