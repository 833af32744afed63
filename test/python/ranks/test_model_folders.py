"""Folders as people have them must give what `transformers` loads, or a refusal with the cause."""

import importlib
import json
import random
import zipfile

import libfsdp
import peft
import pytest
import torch
import transformers
from parity import DEVICE, RANK, SIZE, assert_close, refused
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.core_model_loading import Transpose, WeightConverter

pytestmark = pytest.mark.usefixtures("single_precision")

SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
GROUPED = SIZES | {"num_key_value_heads": 2}
CONFIGS = {
    "Llama": GROUPED | {"tie_word_embeddings": True},
    "Mixtral": GROUPED | {"num_local_experts": 11},
    "GPTNeoX": SIZES,
    "GPT2": {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32},
    "NomicBert": SIZES,
    "Bert": SIZES,
}
WEIGHTS = "model.safetensors"


def make(name):
    family = next(each for each in CONFIGS if name.startswith(each))
    kind = getattr(transformers, name)
    return kind(kind.config_class(**CONFIGS[family])).eval()


def prepare(work):
    libfsdp.collectives.barrier()
    if RANK == 0:
        with torch.device("cpu"):
            work()
    libfsdp.collectives.barrier()


def save(folder, name="LlamaForCausalLM", change=lambda _folder: None):
    prepare(lambda: (make(name).save_pretrained(folder), change(folder)))


def sharded(name="LlamaForCausalLM"):
    return libfsdp.fully_shard(make(name), auto_wrap=libfsdp.wrap.by_type(nn.ModuleList))


def check_loads(folder, name="LlamaForCausalLM"):
    with torch.device("cpu"):
        plain = getattr(transformers, name).from_pretrained(folder).to(DEVICE)
    model = sharded(name)
    assert libfsdp.load_pretrained(folder, model) == libfsdp.LoadReport([], [])
    assert_close(dict(libfsdp.full_state_dict(model)), dict(plain.state_dict()), 0)
    if DEVICE == "cpu":
        tokens = torch.arange(9)[None]
        assert_close(model(tokens)[0], plain(tokens)[0], 1e-5)
    return model


def edit_weights(change):
    return lambda folder: save_file(
        change(load_file(folder / WEIGHTS)), folder / WEIGHTS, {"format": "pt"}
    )


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "GPTNeoXForCausalLM", "NomicBertModel"])
def test_tensors_that_transformers_stacks_renames_or_splits(name, folder):
    save(folder, name)
    model = check_loads(folder, name)
    libfsdp.save_pretrained(folder, model)
    check_loads(folder, name)


def test_a_rank_reads_only_its_own_experts(folder, monkeypatch):
    save(folder, "MixtralForCausalLM")
    plan, read = libfsdp._transformers.Plan, []
    convert = plan.convert

    def counting(self, key, first_row, rows, fetch):
        return convert(self, key, first_row, rows, lambda name: read.append(name) or fetch(name))

    monkeypatch.setattr(plan, "convert", counting)
    libfsdp.load_pretrained(folder, sharded("MixtralForCausalLM"))
    counts = libfsdp.collectives.all_gather(torch.tensor([len(read)]))
    assert (len(counts), counts.sum().item()) == (SIZE, 2 * 11 * 3)


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [("LlamaModel", "LlamaForCausalLM"), ("LlamaForCausalLM", "LlamaModel")],
)
def test_a_base_models_keys(saved, loaded, folder):
    save(folder, saved)
    check_loads(folder, loaded)


OLD_FILES = {
    "LlamaForCausalLM": lambda state: (
        state | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}
    ),
    "GPT2LMHeadModel": lambda state: (
        {key.removeprefix("transformer."): tensor for key, tensor in state.items()}
        | {"h.0.attn.bias": torch.ones(1, 1, 32, 32), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    ),
    "BertForMaskedLM": lambda state: (
        {key.replace("LayerNorm.weight", "LayerNorm.gamma"): t + 1 for key, t in state.items()}
        | {"bert.embeddings.position_ids": torch.arange(512)[None]}
    ),
}


@pytest.mark.parametrize("name", OLD_FILES)
def test_stored_tables_masks_and_old_names(name, folder):
    save(folder, name, edit_weights(OLD_FILES[name]))
    check_loads(folder, name)


def test_a_config_that_names_the_weights(folder):
    def name_others(folder):
        others = {key: tensor + 1 for key, tensor in load_file(folder / WEIGHTS).items()}
        save_file(others, folder / "tuned.safetensors", {"format": "pt"})
        edit_config(folder, transformers_weights="tuned.safetensors")

    save(folder, change=name_others)
    model = check_loads(folder)
    with refused("config.json names 'tuned.safetensors'"):
        libfsdp.save_pretrained(folder, model)


def test_an_adapter_is_named(folder):
    def add_adapter(folder):
        base = transformers.LlamaForCausalLM.from_pretrained(folder)
        lora = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))
        lora.save_pretrained(folder)
        lora.save_pretrained(folder / "alone")

    save(folder, change=add_adapter)
    model = sharded()
    with refused(f"an adapter beside its model.*pass the path of '{WEIGHTS}'"):
        libfsdp.load_pretrained(folder, model, strict=False)
    with refused("holds only an adapter"):
        libfsdp.load_pretrained(folder / "alone", model)
    libfsdp.load_pretrained(folder / WEIGHTS, model)


def without(part):
    return edit_weights(lambda state: {k: t for k, t in state.items() if part not in k})


def quantize(folder):
    scale = {"model.layers.0.self_attn.q_proj.weight_scale": torch.ones(())}
    edit_weights(lambda state: state | scale)(folder)
    edit_config(folder, quantization_config={"quant_method": "fp8"})


def store_twice(folder):
    edit_weights(lambda state: state | {"norm.weight": torch.ones(16)})(folder)


@pytest.mark.parametrize(
    ("change", "strict", "words"),
    [
        (without("lm_head"), True, "1 missing: 'lm_head.weight'"),
        (without("experts.3."), False, r"experts\.\w+_proj' is Float\[10, .*expected Float\[11"),
        (without("0.block_sparse_moe.experts.3.w1"), False, "can't make 'model.layers.0.mlp"),
        (quantize, False, "quantization_config"),
        (store_twice, False, "'model.norm.weight' twice"),
    ],
    ids=["head", "expert", "matrix", "quantized", "twice"],
)
def test_a_refusal_has_the_cause_and_changes_nothing(change, strict, words, folder):
    save(folder, "MixtralForCausalLM", change)
    model = sharded("MixtralForCausalLM")
    before = dict(libfsdp.full_state_dict(model))
    with pytest.raises(libfsdp.UsageError, match=words) as caught:
        libfsdp.load_pretrained(folder, model, strict=strict)
    assert "strict" not in str(caught.value)
    assert_close(dict(libfsdp.full_state_dict(model)), before, 0)


def test_an_export_that_transformers_would_convert_again_is_refused(folder, monkeypatch):
    rule = WeightConverter("q_proj.weight", "q_proj.weight", [Transpose()])
    mapping = importlib.import_module("transformers.conversion_mapping")
    monkeypatch.setattr(mapping, "get_model_conversion_mapping", lambda _model: [rule])
    with refused("can't save 'model.layers.0.self_attn.q_proj.weight'.*own save_pretrained"):
        libfsdp.save_pretrained(folder, sharded())


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM"])
def test_pytorch_model_bin(name, parts, folder):
    def pickle(folder):
        state = load_file(folder / WEIGHTS)
        (folder / WEIGHTS).rename(folder / "consolidated.safetensors")
        files = [f"pytorch_model-0000{i + 1}-of-00002.bin" for i in range(2)]
        places = {key: files[i % 2] for i, key in enumerate(state)}
        for file in files if parts == 2 else ():
            torch.save({key: state[key] + 1 for key in state if places[key] == file}, folder / file)
            index = {"metadata": {}, "weight_map": places}
            (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
        if parts == 1:
            torch.save({key: state[key] + 1 for key in state}, folder / "pytorch_model.bin")

    save(folder, name, pickle)
    check_loads(folder, name)


class Varied(nn.Module):
    """Its state dict has every kind of view and dtype."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(5, 7), nn.BatchNorm1d(7)
        self.register_buffer("mask", torch.rand(3, 4) > 0.5)
        self.register_buffer("empty", torch.zeros(0, 3))

    def as_views(self):
        state = self.state_dict()
        state["linear.weight"] = torch.randn(6, 9).bfloat16()[1:, 2:].t()
        state["linear.bias"] = nn.Parameter(torch.randn(14)[1::2])
        state["norm.weight"] = torch.randn(1).half().expand(7)
        state["norm.bias"], state["norm.running_mean"] = torch.randn(2, 7).double()
        state["mask"] = state["mask"].t().contiguous().t()
        return state


FORMATS = {
    "zip": {},
    "protocol 4": {"pickle_protocol": 4},
    "before 1.6": {"_use_new_zipfile_serialization": False},
}


@pytest.mark.parametrize("form", FORMATS)
def test_every_form_of_torch_save(form, folder):
    torch.manual_seed(0)
    with torch.device("cpu"):
        plain = Varied()
        plain.load_state_dict(state := plain.as_views())
    prepare(lambda: torch.save(state, folder / "pytorch_model.bin", **FORMATS[form]))
    libfsdp.load_pretrained(folder, model := libfsdp.fully_shard(Varied()))
    assert_close(dict(libfsdp.full_state_dict(model)), dict(plain.to(DEVICE).state_dict()), 0)


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_that_is_no_state_dict_is_named_and_not_run(folder):
    path, model = folder / "pytorch_model.bin", libfsdp.fully_shard(Varied())

    def compress():
        torch.save(Varied().state_dict(), folder / "stored")
        with (
            zipfile.ZipFile(folder / "stored") as old,
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new,
        ):
            for record in old.namelist():
                new.writestr(record, old.read(record))

    for write, words in [
        (lambda: torch.save({"model": Varied().state_dict()}, path), "entry 'model'.*not a plain"),
        (lambda: torch.save({"a": RunsCode(folder / "ran")}, path), "entry 'a'"),
        (lambda: torch.save([torch.ones(1)], path), "no state dict"),
        (lambda: torch.save({"a": [0] * 2_000_000}, path), "past the limit"),
        (lambda: path.write_bytes(path.read_bytes()[:9000]), "truncated"),
        (compress, "compressed"),
        (lambda: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
    ]:
        prepare(write)
        with pytest.raises(libfsdp.CheckpointError, match=f"pytorch_model.bin.*{words}"):
            libfsdp.load_pretrained(folder, model)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("form", FORMATS)
def test_a_damaged_pickle_loads_or_is_refused(form, folder):
    path, draws = folder / f"{RANK}.bin", random.Random(RANK)
    with torch.device("cpu"):
        model = Varied()
        torch.save(model.as_views(), path, **FORMATS[form])
    good, errors = path.read_bytes(), []
    for _ in range(400):
        data = bytearray(good)
        for _ in range(draws.randint(1, 3)):
            data[draws.randrange(len(data))] = draws.choice([0, 255, *draws.choices(good, k=4)])
        path.write_bytes(data[: draws.choice([len(data)] * 9 + [draws.randrange(len(data))])])
        try:
            libfsdp.load_pretrained(path, model)
        except (libfsdp.CheckpointError, libfsdp.UsageError) as error:
            errors.append(str(error))
    assert errors
    assert [error for error in errors if path.name not in error] == []
