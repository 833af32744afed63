import array
import json
import math
import os
import shutil
from pathlib import Path

import pytest
from running import run

HERE = Path(__file__).parent
SMALL = ["--width", 32, "--blocks", 2, "--context", 16, "--sample-bytes", 1, "--steps", 12]


def read_tensors(path):
    """A reader of our own, so that the library doesn't check itself."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return {
        name: (
            t["dtype"],
            t["shape"],
            data[start + t["data_offsets"][0] : start + t["data_offsets"][1]],
        )
        for name, t in header.items()
    }


def merged(folder, *options):
    output = folder.with_suffix(".safetensors")
    run("fsdp-ckpt", "merge", folder, output, "--force", *options)
    return {k: v for k, v in read_tensors(output).items() if not k.startswith("libfsdp.")}


def saver(ranks, *words, **options):
    return run("fsdp-run", "-n", ranks, "saver", *words, **options)


def test_checkpoints_pass_to_pytorch_and_back(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    saver(3, "step", "save", first, "step", "save", second, "export", tmp_path / "exported")
    merged(first, "--all")
    merged(second, "--all")
    run("fsdp-run", "-n", 2, os.environ["FSDP_PYTHON"], HERE / "twin.py", tmp_path)

    theirs = read_tensors(tmp_path / "theirs.safetensors")
    for name in ["pieces", "consolidated", "indexed"]:
        saver(3, "load", tmp_path / name, "save", tmp_path / "ours")
        ours = merged(tmp_path / "ours", "--all")
        assert ours.pop("tied.weight") == ours["tokens.weight"]
        assert ours.keys() == theirs.keys()
        for key, tensor in theirs.items():
            if name == "consolidated" and tensor[1] == []:
                continue  # PyTorch's consolidation may write zeros for these.
            if key.endswith(".step"):
                assert int.from_bytes(ours[key][2], "little") == 2
            else:
                assert ours[key] == tensor, key


@pytest.mark.parametrize(("kills", "links"), [(100, "links"), (30, "no-links")])
def test_kills_during_saves_lose_nothing(tmp_path, kills, links):
    assert f"{kills} kills lost nothing" in run("crash", "whole", tmp_path, kills, 1, links).stdout
    # The last kill's leftovers, and one folder each that an overwritten list may still name.
    assert len(list(tmp_path.rglob(".fsdp-*"))) <= 4


def test_no_saves_prunes_and_kills_change_the_users_files(tmp_path):
    output = run("crash", "untouched", tmp_path, 40, 1, "links").stdout
    assert "40 kills lost nothing" in output


def test_exit_waits_for_a_background_save(tmp_path):
    saver(2, "save-and-exit", tmp_path / "a")
    run("fsdp-ckpt", "verify", tmp_path / "a")


def test_the_gpt_resumes_by_itself(tmp_path):
    (tmp_path / "text").write_text("the mill by the river opens at nine. " * 60)

    def train(ranks, name):
        options = ["--checkpoint-dir", tmp_path / name, "--checkpoint-every", 3]
        output = run(
            "fsdp-run", "-n", ranks, "train-gpt", tmp_path / "text", *SMALL, *options
        ).stdout
        return output, merged(tmp_path / name / "step-12", "--all")

    _, unbroken = train(2, "unbroken")
    folders = [path.name for path in (tmp_path / "unbroken").iterdir() if path.is_dir()]
    assert sorted(folders) == ["step-12", "step-6", "step-9"]
    for name in ["same", "other"]:
        shutil.copytree(tmp_path / "unbroken/step-6", tmp_path / name / "step-6")

    output, same = train(2, "same")
    assert "resuming from" in output
    assert "step     6/" not in output
    assert same == unbroken

    _, other = train(3, "other")
    for name, (dtype, _, data) in unbroken.items():
        # A key's bias has no gradient but rounding, which Adam scales up to a whole step.
        if dtype == "F32" and "qkv.bias" not in name:
            pairs = zip(array.array("f", data), array.array("f", other[name][2]), strict=True)
            assert all(math.isclose(a, b, abs_tol=1e-5) for a, b in pairs), name


def test_the_tool_inspects_verifies_and_merges(tmp_path):
    folder, output = tmp_path / "a", tmp_path / "model.safetensors"
    saver(3, "step", "save", folder)
    listing = run("fsdp-ckpt", "inspect", folder, "--tensors").stdout
    for phrase in ["3 file(s)", "step 5", "AdamW", '"lr":0.01', "'epoch': 2", "Float[11, 8]"]:
        assert phrase in listing
    assert "match their checksums" in run("fsdp-ckpt", "verify", folder).stdout

    run("fsdp-ckpt", "merge", folder, output, "--dtype", "bf16")
    dtypes = {name: tensor[0] for name, tensor in read_tensors(output).items()}
    floats = ["tokens.weight", "tied.weight", "mix.weight", "mix.bias", "one_row", "count"]
    assert dtypes == dict.fromkeys(floats, "BF16")
    assert "no checksums" in run("fsdp-ckpt", "verify", output).stdout
    saver(2, "pretrained", output)

    def refusal(*arguments):
        return run("fsdp-ckpt", *arguments, status=1).stderr

    assert "--force" in refusal("merge", folder, output)
    assert "in a checkpoint" in refusal("merge", folder, folder / "model.safetensors")
    assert "--model" in refusal("merge", folder, output, "--model", "ema")
    piece = folder / "rank-00001.safetensors"
    data = bytearray(piece.read_bytes())
    data[8 + int.from_bytes(data[:8], "little")] ^= 1
    piece.write_bytes(data)
    assert "rank-00001.safetensors' is corrupt" in refusal("verify", folder)
    before = output.read_bytes()
    assert "corrupt" in refusal("merge", folder, output, "--all", "--force")
    assert output.read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "model.safetensors"]


def test_the_checkpoint_benchmark_loads_what_it_saved():
    compare = HERE.parents[1] / "tools/bench/compare.py"
    output = run(os.environ["FSDP_PYTHON"], compare, "smoke", "--checkpoints", "--ranks", 1).stdout
    assert "| load from disk |" in output
