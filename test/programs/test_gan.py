import difflib
import os
import re
from pathlib import Path
from statistics import fmean

import pytest
from PIL import Image, ImageStat
from running import run

ROOT = Path(__file__).parents[2]
SMALL = ["--width", 4, "--batch", 6]
COMPARE = Path(__file__).with_name("archive_distances.py")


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
    distances = run(os.environ["FSDP_PYTHON"], COMPARE, *folders).stdout.split()
    assert len(distances) == 6
    assert max(map(float, distances[0::2])) < 1e-9
    assert min(map(float, distances[1::2])) > 1e-5
    plain, sharded = (Image.open(folder / "samples.png") for folder in folders[:2])
    assert sharded.size == (272, 272)
    assert sharded.tobytes() == plain.tobytes()


def test_the_gan_learns_that_discs_are_brighter_than_their_ground(tmp_path):
    run("gan-plain", "--width", 8, "--batch", 8, "--steps", 200, "--out", tmp_path)
    picture = Image.open(tmp_path / "samples.png").convert("L")

    def brightness(left, top):
        corners = [(34 * (i % 8) + left, 34 * (i // 8) + top) for i in range(64)]
        return fmean(ImageStat.Stat(picture.crop((x, y, x + 6, y + 6))).mean[0] for x, y in corners)

    assert brightness(14, 14) > brightness(1, 1) + 20


def test_the_gan_reads_every_kind_of_image_as_pillow_does(tmp_path):
    def train(folder):
        return run("gan-plain", tmp_path / folder, *SMALL, "--steps", 2, "--out", tmp_path)

    grey = Image.linear_gradient("L").resize((50, 70))
    image = Image.merge("RGB", [grey, grey.rotate(90), grey.rotate(180)])
    kinds = {
        "a.JPG": image,
        "b.jpeg": grey,
        "c.png": image.convert("RGBA"),
        "d.png": image.quantize(),
        "e.png": grey.resize((3, 2)),
        "inner/f.png": image,
    }
    for folder in ["mixed", "rgb", "other"]:
        (tmp_path / folder / "inner").mkdir(parents=True)
    for name, kind in kinds.items():
        kind.save(tmp_path / "mixed" / name)
        Image.open(tmp_path / "mixed" / name).convert("RGB").save(tmp_path / "rgb" / name, "PNG")
        grey.save(tmp_path / "other" / name)
    (tmp_path / "mixed/notes.txt").write_text("no image")
    (tmp_path / "mixed/.hidden.png").write_bytes(b"\x89PNG, but no more")
    mixed = train("mixed")
    assert "passing over 1 file(s)" in mixed.stderr
    assert train("rgb").stdout == mixed.stdout != train("other").stdout


@pytest.mark.parametrize("name", ["cut.png", "cut.jpg"])
def test_the_gan_names_a_damaged_image(tmp_path, name):
    Image.effect_noise((64, 64), 50).save(tmp_path / name)
    assert "holds 1 image(s)" in run("gan-plain", tmp_path, "--out", tmp_path, status=1).stderr
    os.truncate(tmp_path / name, 900)
    assert f'{name}": ' in run("gan-plain", tmp_path, "--out", tmp_path, status=1).stderr


def test_the_ranks_must_divide_the_batch(tmp_path):
    command = ["fsdp-run", "-n", 2, "gan-sharded", "--batch", 5, "--out", tmp_path]
    assert "multiple of the number of ranks" in run(*command, status=1).stderr
