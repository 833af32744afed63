"""Scripted and traced models."""

import pytest
import torch
from architectures import Recurrent, UNet, images, series
from driver import BATCH, STEPS, assert_refused, assert_trained, obey, obey_each, train, training
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Gated(nn.Module):
    """Its element-wise operators on weights are what the JIT fuses."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(130, 130), nn.Linear(130, 130)
        self.second.weight = self.first.weight
        self.gain = nn.Parameter(torch.rand(130))
        self.register_buffer("table", torch.randn(130, 130) / 10)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count = self.count + 1
        y = (self.first(x) * self.gain + self.gain.sin()).sigmoid() * self.count
        return self.second(y) @ self.table


def rows(_step):
    return (torch.randn(BATCH, 130),), {}


@pytest.mark.parametrize("ranks", [0, 1, 2, 3])
def test_a_model_trains_as_in_python(tmp_path, ranks):
    scripts, expected = {}, {}
    for build, batch_at in [(Gated, rows), (UNet, images), (Recurrent, series)]:
        torch.manual_seed(0)
        model, data = build(), [batch_at(step) for step in range(STEPS)]
        trained = train(model, data)
        shard = [("shard", {"wrap": "*"})] if ranks else []
        for way in ["script", "trace"] if build is not Gated else ["script"]:
            path = tmp_path / f"{build.__name__}.{way}"
            state = {name: each.clone() for name, each in model.state_dict().items()}
            saved = (
                torch.jit.script(model) if way == "script" else torch.jit.trace(model, data[0][0])
            )
            saved.load_state_dict(state)  # Tracing has run it.
            saved.save(path)
            scripts[path.name] = [("load", path, {}), *shard, *training(data)]
            expected[path.name] = trained
        if build is Gated:
            model.count += 4
            scripts["held"] = [("hold", path, data[0][0]), *shard, *training(data)]
            expected["held"] = train(model, data)
    for name, results in obey_each(scripts, ranks=ranks or 1).items():
        print(name)
        assert_trained(results, expected[name])


def test_a_script_follows_eval_and_a_trace_refuses_it(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)), (torch.randn(BATCH, 4),)
    torch.jit.script(model).save(script := tmp_path / "script")
    torch.jit.trace(model, x, check_trace=False).save(trace := tmp_path / "trace")
    evaluate = [("eval",), ("call", x, {})]
    results = obey(
        [
            ("load", script, {}),
            *evaluate,
            ("load", trace, {}),
            *evaluate,
            ("load", trace, {"recompute": "0"}),
        ]
    )
    torch.testing.assert_close(results[2][0], model.eval()(*x))
    assert_refused(results[5], "UsageError", "aten::dropout is fixed in the other")
    assert_refused(results[6], "UsageError", "apply only to torch.export")
