"""A training step beside the model's other methods."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hlo_export import export_methods, export_to_stablehlo, to_tflite, verify
from tests.harness.training import ROWS, condition, rows


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 6, bias=False), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 3))
        self.norm = nn.BatchNorm1d(2)
        self.optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)

    def forward(self, x):
        return self.net(self.norm(x.view(-1, 2, 2)).flatten(1))

    def accumulate(self, x, y):
        self.train()
        (loss := F.cross_entropy(self(x), y)).backward()
        return loss.detach()

    def descend(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def learn(self, x, y):
        self.optimizer.zero_grad()
        loss = self.accumulate(x, y)
        self.optimizer.step()
        return loss

    @torch.no_grad()
    def predict(self, x):
        return self.eval()(x)


def arguments(name, count):
    return rows(count)[: {"descend": 0, "predict": 1}.get(name, 2)]


def check_calls(edge, model, order):
    for count, name in enumerate(order, 1):
        args = arguments(name, count)
        torch.testing.assert_close(edge[name](*args), getattr(model, name)(*args), rtol=1e-4, atol=1e-4)


def exported(model, names, **options):
    calls = {name: arguments(name, 4) for name in names}
    shapes = {name: (ROWS,) * len(args) for name, args in calls.items()}
    return export_methods(model, calls, dynamic_shapes=shapes, **options)


@pytest.mark.parametrize("state", ["explicit", "variables"])
def test_a_prediction_sees_what_was_learnt(state):
    model = Model().eval()
    before = condition(model)
    edge = to_tflite(exported(model, ["learn", "predict"]), state=state, verify=state == "explicit")
    torch.testing.assert_close(condition(model), before, rtol=0, atol=0)
    check_calls(edge, model, ["predict", "learn", "predict", "learn", "learn", "predict"])


def test_gradients_add_up_over_the_calls_of_one_method_for_another():
    model = Model().eval()
    edge = to_tflite(exported(model, ["accumulate", "descend", "predict"]))
    check_calls(
        edge, model, ["descend", "accumulate", "accumulate", "descend", "descend", "accumulate", "predict"]
    )


def test_verify_starts_from_the_export_after_the_model_has_trained_on():
    model = Model().eval()
    edge = to_tflite(exported(model, ["learn"]))
    model.learn(*rows(4))
    before = condition(model)
    assert verify(edge).ok
    torch.testing.assert_close(condition(model), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("error:.*training mode")
def test_training_mode_gives_no_warning_where_the_model_trains():
    exported(Model().train(), ["learn"])
    with pytest.warns(UserWarning, match="training mode"):
        exported(Model().train(), ["predict"])


def test_a_function_trains_the_model_in_its_closure():
    net = nn.Linear(4, 3)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.1)

    def step(x, y):
        optimizer.zero_grad()
        (loss := F.cross_entropy(net(x), y)).backward()
        optimizer.step()
        return loss

    weights = copy.deepcopy(net.state_dict())
    edge = to_tflite(export_to_stablehlo(step, rows(4), dynamic_shapes=(ROWS, ROWS)), verify=True)
    torch.testing.assert_close(net.state_dict(), weights, rtol=0, atol=0)
    for batch in map(rows, (3, 8, 1)):
        torch.testing.assert_close(edge(*batch), step(*batch))
