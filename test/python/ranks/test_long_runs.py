"""A fixed route, and checkpoints in memory."""

import libfsdp
import torch
from parity import RANK, Net, batch, same, sharded_net


@same
def test_a_fixed_route_takes_no_vote(run):
    model = run.shard(Net())
    if not run.sharded:
        for _ in range(6):
            run.train(model, steps=1)
        return model
    with libfsdp.FixedRoute() as route:
        for _ in range(6):
            votes = libfsdp.init().stats()["votes"]
            run.train(model, steps=1)
            route.end_step()
        assert route.is_fixed()
        assert libfsdp.init().stats()["votes"] == votes
    return model


def test_a_job_resumes_from_memory_and_then_from_disk(folder, monkeypatch):
    monkeypatch.setenv("FSDP_MEMORY_DIR", str(folder))
    parent, model, fresh = folder / "run", sharded_net(), sharded_net()
    optimizer, other = (torch.optim.Adam(each.parameters()) for each in (model, fresh))
    assert libfsdp.load_latest_checkpoint(parent, model, optimizer) is None
    model(batch(RANK)).sum().backward()
    optimizer.step()
    libfsdp.save_checkpoint_in_memory(parent, model, optimizer, step=1, values={"best": 0.5})

    loaded = libfsdp.load_latest_checkpoint(parent, fresh, other)
    assert (loaded.from_memory, loaded.step, loaded.values) == (True, 1, {"best": 0.5})
    for each, its_optimizer in [(model, optimizer), (fresh, other)]:
        its_optimizer.zero_grad()
        each(batch(RANK, 1)).sum().backward()
        its_optimizer.step()
    expected = libfsdp.full_state_dict(model)
    torch.testing.assert_close(libfsdp.full_state_dict(fresh), expected, rtol=0, atol=0)

    libfsdp.save_checkpoint(parent / "step-2", model, optimizer, step=2)
    loaded = libfsdp.load_latest_checkpoint(parent, fresh, other)
    assert (loaded.from_memory, loaded.step) == (False, 2)
