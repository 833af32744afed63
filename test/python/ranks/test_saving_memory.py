"""Muon, Adafactor, 8-bit state, stepping in backward, and codecs."""

import copy

import libfsdp
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from parity import RANK, SIZE, Net, Run, assert_close, batch, check_same, refused, sharded_net
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

SHARDED = Run(sharded=True)


def split(model):
    return ([p for p in model.parameters() if (p.dim() == 2) == kind] for kind in (True, False))


def cost_of(work):
    before = libfsdp.init().stats()
    work()
    return {name: value - before[name] for name, value in libfsdp.init().stats().items()}


@pytest.mark.parametrize("kind", ["stock", "ours", "ours, whole"])
def test_muon_beside_adamw_is_pytorchs_in_one_process(kind):
    def program(run):
        model = run.shard(Net(), keep_matrices_whole="whole" in kind)
        matrices, others = split(model)
        muon = libfsdp.optim.Muon if run.sharded and "ours" in kind else torch.optim.Muon
        second = torch.optim.AdamW(others, 0.05)
        first = muon(matrices, 0.05, adjust_lr_fn="match_rms_adamw" if "whole" in kind else None)
        return run.train(model, first, before_step=lambda: (second.step(), second.zero_grad()))

    check_same(program)


def test_muon_takes_each_expert_as_a_matrix():
    torch.manual_seed(0)
    experts, gradient = nn.ParameterList([torch.randn(5, 7, 4)]), torch.randn(5, 7, 4)
    apart = [nn.Parameter(each.clone()) for each in experts[0].detach()]
    libfsdp.fully_shard(experts)
    (experts[0] * gradient).sum().backward()
    assert cost_of(libfsdp.optim.Muon(experts.parameters()).step)["all_to_all_bytes"] == 0
    for each, own in zip(apart, gradient, strict=True):
        each.grad = own
    torch.optim.Muon(apart).step()
    assert_close(experts[0].full_tensor(), torch.stack(apart))


@pytest.mark.parametrize("options", [{}, {"foreach": True, "maximize": True, "weight_decay": 0.1}])
def test_stock_adafactor_sends_no_matrix(options):
    def program(run):
        model = Net()
        model.kernel = nn.Parameter(torch.randn(4, 3, 2, 1))
        optimizer = torch.optim.Adafactor(run.shard(model).parameters(), 0.1, **options)
        run.train(model, optimizer, lambda step: run.loss(model, step) + model.kernel.sin().sum())
        cost = cost_of(optimizer.step)
        assert cost["all_gather_bytes"] == 0 and cost["all_reduces"] <= 2
        return model, [optimizer.state[p]["row_var"] for p in model.parameters() if p.dim() > 1]

    check_same(program)


@pytest.mark.parametrize("way", ["ours", "dcp", "state_dict"])
def test_8_bit_state_stays_bytes_through_a_save(folder, way):
    def build(seed):
        torch.manual_seed(seed)
        model = libfsdp.fully_shard(nn.Sequential(nn.Linear(6, 70), nn.Linear(70, 7)))
        return model, libfsdp.optim.AdamW8bit(model.parameters(), 0.05)

    saved, loaded = build(0), build(1)
    SHARDED.train(*saved).zero_grad()
    if way == "ours":
        libfsdp.save_checkpoint(folder, *saved)
        libfsdp.load_checkpoint(folder, *loaded)
    elif way == "dcp":
        dcp.save(dict(enumerate(get_state_dict(*saved))), checkpoint_id=folder)
        dcp.load(state := dict(enumerate(get_state_dict(*loaded))), checkpoint_id=folder)
        set_state_dict(*loaded, model_state_dict=state[0], optim_state_dict=state[1])
    else:
        for source, target in zip(saved, loaded, strict=True):
            target.load_state_dict(copy.deepcopy(source.state_dict()))
    moment = loaded[1].state[loaded[0][1].weight]["exp_avg"]
    assert moment.dtype == torch.uint8 and len(moment.to_local()) <= -(-7 // SIZE)
    found, expected = (libfsdp.full_state_dict(SHARDED.train(*pair)) for pair in (loaded, saved))
    assert_close(found, expected, 0)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}, "hooks"])
def test_stepping_in_backward_gives_the_same_bits(options):
    expected, model = sharded_net(), sharded_net()
    settings = {} if options == "hooks" else options
    SHARDED.train(expected, torch.optim.AdamW(expected.parameters(), 0.05, **settings))
    optimizers = [torch.optim.AdamW(model.parameters(), 0.05, **settings)]
    if options == "hooks":  # As PyTorch's tutorial does it.
        own, optimizers = {p: torch.optim.AdamW([p], 0.05) for p in model.parameters()}, []
        for parameter in own:
            parameter.register_post_accumulate_grad_hook(
                lambda p: (own[p].step(), own[p].zero_grad())
            )
    with libfsdp.step_in_backward(model, *optimizers):
        for step in range(3):
            SHARDED.loss(model, step).backward()
    assert_close(libfsdp.full_state_dict(model), libfsdp.full_state_dict(expected), 0)
    if optimizers:
        with refused("has stepped the optimizer"):
            nn.utils.clip_grad_norm_(model.parameters(), 1)


class Counting(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1


class Normalizing(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.norm()


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (torch.optim.Adafactor, "got Adafactor"),
        (Counting, "changes its 'count'"),
        (Normalizing, "needs the other ranks"),
    ],
)
def test_an_optimizer_that_cannot_step_in_backward_is_refused(kind, words):
    model = sharded_net()
    with refused(words), libfsdp.step_in_backward(model, kind(model.parameters())):
        model(batch(RANK)).sum().backward()
    SHARDED.train(model)


class Exact:
    def name(self):
        return "exact"

    def row_bytes(self, width):
        return 8 * width

    def encode(self, rows):
        return rows.double().contiguous().view(torch.uint8)

    def decode(self, encoded, rows):
        rows.copy_(encoded.clone(memory_format=torch.contiguous_format).view(torch.float64))


def test_a_codec_of_ones_own():
    policy = libfsdp.MixedPrecisionPolicy(torch.float64, param_codec=Exact(), reduce_codec=Exact())
    check_same(lambda run: run.train(run.shard(Net(), mp_policy=policy)))
    with refused("param_codec is 'int8'"):
        sharded_net(mp_policy=libfsdp.MixedPrecisionPolicy(param_codec="int8"))


def test_lora_on_a_4_bit_llama():
    codec = libfsdp.codecs.nf4()
    sizes = {"hidden_size": 16, "intermediate_size": 23, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=2, use_cache=False, **sizes)

    def program(run):
        adapter = peft.LoraConfig(r=2, target_modules="all-linear")
        model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapter)
        for layer in model.base_model.model.model.layers:
            if run.sharded:
                libfsdp.fully_shard(
                    layer, mp_policy=libfsdp.MixedPrecisionPolicy(frozen_codec=codec)
                )
                assert layer.mlp.up_proj.base_layer.weight.dtype == torch.uint8
                continue
            for weight in (p for p in layer.parameters() if p.dim() > 1 and not p.requires_grad):
                codec.decode(codec.encode(weight), weight)
        if run.sharded:
            libfsdp.fully_shard(model)
            with refused("can't be copied"):
                copy.deepcopy(model)

        def loss(step):
            return run.mean(lambda r: model(batch(r, step).abs().mul(5).long()).logits.sin().mean())

        run.train(model, torch.optim.SGD(model.parameters(), 1), loss)
        return [p for p in model.parameters() if p.requires_grad]

    check_same(program, 1e-6)  # Its norms are in single precision.
