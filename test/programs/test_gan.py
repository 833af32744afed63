import difflib
import os
import re
from pathlib import Path

import pytest
from PIL import Image
from running import run

ROOT = Path(__file__).parents[2]
SMALL = ["--width", 4, "--batch", 6]
# For each file in the first folder: how far the second folder's tensors are, and the third's.
COMPARE = """
import sys, torch
for name in ["generator.pt", "discriminator.pt", "average.pt"]:
    first, *others = (torch.jit.load(f"{folder}/{name}").state_dict() for folder in sys.argv[1:])
    assert all(other.keys() == first.keys() for other in others)
    print(*(max(float((first[k] - other[k]).abs().max()) for k in first) for other in others))
"""


def added_lines():
    plain, sharded = (
        (ROOT / "examples/gan" / name).read_text().splitlines()
        for name in ["plain.cpp", "sharded.cpp"]
    )
    changes = difflib.SequenceMatcher(None, plain, sharded, autojunk=False).get_opcodes()
    changes = [change for change in changes if change[0] != "equal"]
    count = sum(max(i2 - i1, j2 - j1) for _, i1, i2, j1, j2 in changes)
    return count, [line for _, _, _, j1, j2 in changes for line in sharded[j1:j2]]


def test_the_port_is_ten_lines_and_the_manual_shows_them():
    count, lines = added_lines()
    assert 0 < count <= 10
    manual = re.findall(r"^\+ *(.*)", (ROOT / "docs/porting.md").read_text(), re.MULTILINE)
    assert manual[: len(lines)] == [line.strip() for line in lines]


def test_plain_and_sharded_reach_the_same_weights(tmp_path):
    def train(name, *program, steps=20):
        arguments = [*SMALL, "--double", "--steps", steps, "--out", tmp_path / name]
        return run(*program, *arguments, CUDA_VISIBLE_DEVICES="").stdout

    assert train("plain", "gan-plain") == train("sharded", "fsdp-run", "-n", 3, "gan-sharded")
    train("earlier", "gan-plain", steps=19)
    folders = [tmp_path / name for name in ["plain", "sharded", "earlier"]]
    distances = run(os.environ["FSDP_PYTHON"], "-c", COMPARE, *folders).stdout.split()
    assert len(distances) == 6
    assert max(map(float, distances[0::2])) < 1e-9
    assert min(map(float, distances[1::2])) > 1e-5
    plain, sharded = (Image.open(folder / "samples.png") for folder in folders[:2])
    assert sharded.size == (272, 272)
    assert sharded.tobytes() == plain.tobytes()


def test_the_gan_learns_the_colour_of_a_folder_of_images(tmp_path):
    folder = tmp_path / "images"
    (folder / "inner").mkdir(parents=True)
    red = Image.new("RGB", (50, 70), (220, 30, 30))
    for name in ["a.png", "b.JPG", "inner/c.jpeg"]:
        red.save(folder / name)
    red.convert("RGBA").save(folder / "alpha.png")
    red.quantize().save(folder / "palette.png")
    red.resize((3, 2)).save(folder / "tiny.png")
    (folder / "notes.txt").write_text("no image")
    (folder / ".hidden.png").write_bytes(b"\x89PNG, but no more")
    result = run("gan-plain", folder, *SMALL, "--steps", 300, "--out", tmp_path)
    assert "passing over 1 file(s)" in result.stderr
    sample = Image.open(tmp_path / "samples.png").crop((1, 1, 33, 33))
    r, g, b = sample.resize((1, 1), Image.Resampling.BOX).getpixel((0, 0))
    assert r > max(g, b) + 60


@pytest.mark.parametrize("name", ["cut.png", "cut.jpg"])
def test_the_gan_names_a_damaged_image(tmp_path, name):
    Image.effect_noise((64, 64), 50).save(tmp_path / name)
    assert "holds 1 image(s)" in run("gan-plain", tmp_path, "--out", tmp_path, status=1).stderr
    os.truncate(tmp_path / name, 900)
    assert f'{name}": ' in run("gan-plain", tmp_path, "--out", tmp_path, status=1).stderr


def test_the_ranks_must_divide_the_batch(tmp_path):
    command = ["fsdp-run", "-n", 2, "gan-sharded", "--batch", 5, "--out", tmp_path]
    assert "multiple of the number of ranks" in run(*command, status=1).stderr
