"""Models that change after `fully_shard`."""

import copy

import libfsdp
import peft
import pytest
import torch
import transformers
from parity import (
    RANK,
    WIDTH,
    Block,
    Net,
    batch,
    check_same,
    refused,
    same,
    sharded_net,
)
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune


def assert_sharded(run, model):
    assert not run.sharded or all(libfsdp._C.handle_and_shard(p) for p in model.parameters())
    return model


def small_llama(run, tied=False):
    sizes = {"hidden_size": 12, "intermediate_size": 18, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=24, num_hidden_layers=2, tie_word_embeddings=tied, use_cache=False, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    return run.shard(model, type(model.model.layers[0]))


def train_on_tokens(run, model, vocabulary, optimizer=None):
    def loss(rank, step):
        tokens = (batch(rank, step) * 100).long() % vocabulary
        return model(input_ids=tokens).logits.square().mean()

    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return run.train(model, optimizer, lambda step: run.mean(lambda rank: loss(rank, step)))


@pytest.mark.parametrize("tied", [False, True])
def test_a_vocabulary_grows(tied):
    def program(run):
        model = train_on_tokens(run, small_llama(run, tied), 24)
        model.zero_grad()
        model.resize_token_embeddings(31, mean_resizing=False)
        return assert_sharded(run, train_on_tokens(run, model, 31))

    check_same(program, 1e-6)  # Its norms compute in single precision.


def test_an_adapter_is_added_trained_and_merged():
    def program(run):
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
        model = peft.get_peft_model(small_llama(run), config)
        assert_sharded(run, train_on_tokens(run, model, 24))
        model.zero_grad()
        merged = model.merge_and_unload().requires_grad_()
        return assert_sharded(run, train_on_tokens(run, merged, 24))

    check_same(program, 1e-6)


@pytest.mark.parametrize("options", [{}, {"offload_policy": libfsdp.CPUOffloadPolicy()}])
def test_a_head_is_replaced_and_the_rest_keeps_its_optimizer_state(options):
    def program(run):
        model = run.shard(Net(), **options)
        optimizer = torch.optim.AdamW([p for n, p in model.named_parameters() if "head" not in n])
        run.train(model, optimizer)
        model.head = nn.Linear(WIDTH, 7)
        model.blocks.append(Block())
        optimizer.add_param_group({"params": [*model.head.parameters()]})
        optimizer.add_param_group({"params": [*model.blocks[-1].parameters()]})
        return assert_sharded(run, run.train(model, optimizer))

    check_same(program)


def test_a_parameter_that_has_left_frees_its_rows():
    model = libfsdp.fully_shard(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4000)))
    libfsdp.collectives.barrier()
    before = libfsdp.init().stats()["live_bytes"]
    model[1] = nn.Linear(WIDTH, 1)
    model(batch(RANK)).sum().backward()
    assert libfsdp.init().stats()["live_bytes"] < before - 4000 * WIDTH


@same
def test_a_new_layer_evaluates_on_one_rank_and_is_saved_before_any_forward(run):
    model = run.shard(Net())
    model.head = nn.Linear(WIDTH, 3).requires_grad_(False)
    with torch.no_grad():
        output = model(batch(0)) if RANK == 0 else None
    return output, run.whole(model), assert_sharded(run, model)


@same
def test_accumulation_reaches_a_new_layer(run):
    model = run.shard(Net())
    model.blocks[0].up = nn.Linear(WIDTH, 13)
    run.loss(model).backward()
    if run.sharded:
        before = libfsdp.init().stats()["reductions"]
        with libfsdp.no_sync(model):
            run.loss(model, 1).backward()
        assert libfsdp.init().stats()["reductions"] == before
    else:
        run.loss(model, 1).backward()
    run.loss(model, 2).backward()
    return run.whole(model), run.train(copy.deepcopy(model))


@same
def test_pruning_is_added_and_made_permanent(run):
    model = run.shard(Net())
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    run.train(model, optimizer)
    prune.l1_unstructured(model.blocks[0].up, "weight", 0.5)
    run.train(model, optimizer)
    prune.remove(model.blocks[0].up, "weight")
    return assert_sharded(run, run.train(model, optimizer))


class Halved(nn.Module):
    def forward(self, weight):
        return weight.tanh() / 2


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("units", [Block, nn.Linear])
@pytest.mark.parametrize("kind", ["own", "weight_norm"])
def test_a_parametrization_is_added_and_removed(kind, units, first):
    def program(run):
        model = Net()
        layer = model.blocks[0].up
        if not first:
            run.shard(model, units)
        if kind == "own":
            parametrize.register_parametrization(layer, "weight", Halved())
        else:
            parametrizations.weight_norm(layer)
        if first:
            run.shard(model, units)
        assert_sharded(run, run.train(model)).zero_grad()
        parametrize.remove_parametrizations(layer, "weight")
        return assert_sharded(run, run.train(model))

    check_same(program)


@pytest.mark.parametrize(
    "options",
    [{}, {"offload_policy": libfsdp.CPUOffloadPolicy()}, {"mesh": libfsdp.Mesh(shard=1)}],
)
def test_the_model_goes_to_another_dtype_and_back(options):
    def program(run):
        model = run.shard(Net(), **options)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        run.train(model, optimizer).float()
        assert {(p.dtype, p.grad.dtype) for p in model.parameters()} == {(torch.float32,) * 2}
        output = model(batch(0).float()).detach()
        return output, assert_sharded(run, run.train(model.double(), optimizer))

    check_same(program, 1e-5)


def test_a_local_tensor_from_before_a_change_is_refused():
    model = sharded_net(mesh=libfsdp.Mesh(shard=1))
    rows = model.first.weight.detach().to_local()
    model.head.weight.data = torch.zeros(1, WIDTH + 1)
    with refused("laid out again"):
        rows.add_(1)
