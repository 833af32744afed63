"""One binary under each launcher."""

import os
import socket
from pathlib import Path

import pytest
from running import free_port, run, run_by_hand, started, torchrun_variables


def expected_lines(ranks):
    result = run("probe").stdout.split()[-1]
    return [f"rank {rank} of {ranks}: {result}" for rank in range(ranks)]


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


def test_a_job_on_one_host_stays_on_loopback():
    with started(["probe", "busy", 0], torchrun_variables(3)) as ranks:
        assert ranks[0].stdout.readline() == "busy\n"
        files = {os.readlink(path) for r in ranks for path in Path(f"/proc/{r.pid}/fd").iterdir()}
        tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    ours = [row[1].split(":")[0] for row in rows if f"socket:[{row[9]}]" in files]
    assert len(ours) > 12
    assert {address.removeprefix("0" * 16 + "FFFF0000") for address in ours} == {"0100007F"}


def test_ten_thousand_steps_leave_nothing_more():
    output = run("fsdp-run", "-n", 2, "probe", "long").stdout
    rows = [list(map(int, line.split()[1:])) for line in output.splitlines()]
    heap, resident, descriptors = zip(*rows, strict=True)
    assert len(rows) == 100
    # The book of routes fills and starts again. A leak of one allocation a step would be 128 KB.
    assert max(heap[60:]) < max(heap[20:60]) + 50_000
    assert max(resident[60:]) < max(resident[20:60]) + 500_000
    assert len(set(descriptors)) == 1
