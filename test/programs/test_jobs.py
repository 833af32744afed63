"""One binary under each launcher, and the survivors of a rank that fails."""

import os
import socket

import pytest
from running import free_port, run, run_by_hand


def expected_lines(ranks):
    result = run("probe").stdout.split()[-1]
    return [f"rank {rank} of {ranks}: {result}" for rank in range(ranks)]


def torchrun_variables(ranks):
    store = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [store | {"RANK": str(rank)} for rank in range(ranks)]


def test_fsdp_run():
    result = run("fsdp-run", "-n", 3, "probe")
    assert sorted(result.stdout.splitlines()) == expected_lines(3)
    assert result.stderr == ""


def test_torchrun_whose_agent_owns_the_store():
    torchrun = [os.environ["FSDP_PYTHON"], "-m", "torch.distributed.run", "--no-python"]
    place = ["--nproc-per-node=3", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert sorted(run(*torchrun, *place, "probe").stdout.splitlines()) == expected_lines(3)


@pytest.mark.parametrize(
    ("rank_variable", "job"),
    [
        ("SLURM_PROCID", {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}),
        ("OMPI_COMM_WORLD_RANK", {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}),
        ("PMI_RANK", {"PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}),
    ],
)
def test_the_environments_of_slurm_and_mpirun(rank_variable, job):
    job = job | {"MASTER_PORT": free_port()}
    results = run_by_hand(["probe"], [job | {rank_variable: str(rank)} for rank in range(2)])
    assert results == [(0, line + "\n") for line in expected_lines(2)]


def test_a_bad_environment_is_named():
    assert 'WORLD_SIZE is "x"' in run("probe", status=1, RANK="0", WORLD_SIZE="x").stderr
    message = run("probe", status=1, FSDP_BACKEND="nccl", CUDA_VISIBLE_DEVICES="").stderr
    assert "FSDP_BACKEND is nccl, but LibTorch sees no GPU" in message


def test_a_port_in_use_is_named():
    variables = torchrun_variables(2)[0]
    with socket.create_server(("127.0.0.1", int(variables["MASTER_PORT"]))):
        assert "set MASTER_PORT to a free port" in run("probe", status=1, **variables).stderr


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("kill", "failed while"),
        ("throw", "failed while"),
        ("freeze", "failed while"),
        ("leave", "rank 2 has destroyed its part"),
        ("drop", "after rank 2 had destroyed its part"),
        ("short", "after rank 2 had destroyed its part"),
    ],
)
def test_the_survivors_stop_without_a_launcher(fault, message):
    for status, output in run_by_hand(["probe", fault], torchrun_variables(3), wait_for=2):
        assert status == 1
        assert message in output
