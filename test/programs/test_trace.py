import itertools
import json
import re

from running import read_until, run, started, torchrun_variables

UNITS = [f"unit '{number}' (torch::nn::LinearImpl)" for number in range(4)]


def spans_in(path, track):
    events = json.loads(path.read_text())["traceEvents"]
    (number,) = (e["tid"] for e in events if e["ph"] == "M" and e["args"]["name"] == track)
    return [event for event in events if event["ph"] == "X" and event["tid"] == number]


def test_each_rank_traces_its_steps_by_unit(tmp_path):
    (summary,) = run(
        "fsdp-run", "-n", 3, "probe", FSDP_TRACE=str(tmp_path / "new")
    ).stderr.splitlines()
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == [
        f"rank-{rank}.json" for rank in range(3)
    ]
    for path in (tmp_path / "new").iterdir():
        program = spans_in(path, "program")
        step = [f"forward {unit}" for unit in UNITS] + [f"backward {unit}" for unit in UNITS[:0:-1]]
        assert [span["name"] for span in program] == 4 * step
        assert all(a["ts"] + a["dur"] <= b["ts"] + 0.01 for a, b in itertools.pairwise(program))
        names = [span["name"] for span in spans_in(path, "libfsdp")]
        for unit in UNITS:
            assert names.count(f"reduce {unit}") == names.count(f"wait_for_reduction {unit}") == 4
            assert names.count(f"gather {unit}") >= names.count(f"wait_for_gather {unit}") >= 4

    engine = spans_in(tmp_path / "new/rank-0.json", "libfsdp")
    waits = [span["dur"] for span in engine if span["name"].startswith(("wait", "vote"))]
    figures = re.search(r"rank 0: waited (\S+) s .* Prefetch hit (\d+) of (\d+) times", summary)
    assert abs(float(figures[1]) - sum(waits) / 1e6) < 0.001
    assert int(figures[3]) / 2 < int(figures[2]) < int(figures[3])


def test_the_trace_of_a_failed_job_still_opens(tmp_path):
    run("fsdp-run", "-n", 2, "probe", "kill", 1, status=128 + 9, FSDP_TRACE=str(tmp_path))
    for rank in range(2):
        assert json.loads((tmp_path / f"rank-{rank}.json").read_text())["traceEvents"]


def test_a_trace_that_is_being_written_is_not_replaced(tmp_path):
    variables = {"FSDP_TRACE": str(tmp_path)}
    with started(["probe", "busy", 0], torchrun_variables(1, **variables)) as (first,):
        read_until(first, "busy")
        before = (tmp_path / "rank-0.json").read_text()
        run("probe", **variables)
    assert (tmp_path / "rank-0.json").read_text() == before
    assert spans_in(tmp_path / "rank-0-2.json", "program")


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    message = run("probe", status=1, FSDP_TRACE=str(tmp_path / "file")).stderr
    assert f"can't write the trace {tmp_path}/file/rank-0.json: Not a directory" in message
