import copy

import libfsdp
import pytest
import torch
from parity import DEVICE, Block, Net, batch, check_same
from torch._dynamo.testing import CompileCounterWithBackend

WAYS = ["each block first", "each block in place", "the whole model"]


@pytest.mark.parametrize("way", WAYS)
def test_compiled_blocks_are_one_graph_that_is_kept(way):
    def program(run):
        model = called = Net(4)
        torch.compiler.reset()
        # Inductor's kernels read raw pointers. It makes none for the test device.
        counter = CompileCounterWithBackend("aot_eager" if DEVICE == "sim" else "inductor")
        if run.sharded and way == "each block first":
            for i, block in enumerate(model.blocks):
                model.blocks[i] = torch.compile(block, backend=counter, fullgraph=True)
        run.shard(model, torch._dynamo.OptimizedModule if way == "each block first" else Block)
        if run.sharded and way == "each block in place":
            for block in model.blocks:
                block.compile(backend=counter)
        if run.sharded and way == "the whole model":
            called = torch.compile(model, backend=counter)

        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        run.train(called, optimizer, steps=1)
        with torch.compiler.set_stance("fail_on_recompile"):
            run.train(called, optimizer)
        if run.sharded:
            codes = [graph.code for graph in counter.graphs]
            (of_blocks,) = [code for code in codes if "layer_norm" in code]
            assert of_blocks.count("nn.linear") == 2
        return run.whole(called)[0]

    check_same(program)


def test_a_graph_is_traced_while_there_are_gradients_and_follows_eval():
    def program(run):
        model = Net()
        model.blocks[0].norm = torch.nn.Dropout(1.0)
        run.train(run.shard(model))
        torch.compiler.reset()
        if run.sharded:
            model.blocks[0].compile(backend="aot_eager")
        outputs = [model.train(mode)(batch(0)) for mode in [True, False]]
        return outputs, copy.deepcopy(model)(batch(0))

    check_same(program)


def test_the_marks_are_those_that_dynamo_reads():
    model = libfsdp.fully_shard(Net())
    assert all(m._is_fsdp_managed_module and m._fsdp_use_orig_params for m in model.modules())


def test_a_compiled_function_of_shards_and_gradients():
    def step(parameter, gradient):
        parameter.sub_(0.1 * gradient / gradient.square().sum().sqrt())

    def program(run):
        model = run.shard(torch.nn.Linear(6, 12, bias=False))
        run.loss(model).backward()
        (parameter,) = model.parameters()
        with torch.no_grad():
            (torch.compile(step) if run.sharded else step)(parameter, parameter.grad)
        return model

    check_same(program)


@pytest.mark.parametrize("foreach", [False, True])
def test_a_compiled_step_of_an_optimizer(foreach):
    def program(run):
        model = run.shard(torch.nn.Linear(6, 5))
        optimizer = torch.optim.AdamW(model.parameters(), 0.05, foreach=foreach)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        torch.compiler.reset()
        step = torch.compile(lambda: optimizer.step()) if run.sharded else optimizer.step
        for number in range(4):
            optimizer.zero_grad()
            run.loss(model, number).backward()
            step()
            schedule.step()
        return model

    check_same(program)
