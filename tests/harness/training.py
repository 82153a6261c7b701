"""Comparing an exported training step with the same steps in PyTorch."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from hlo_export import export_to_stablehlo, to_tflite

ROWS = {0: Dim("batch", min=1, max=8)}


def rows(count):
    return torch.randn(count, 4), torch.randint(3, (count,))


class Learner(nn.Module):
    """`step(self, x, y)` is its `forward`."""

    def __init__(self, step, optimizer=lambda net: torch.optim.SGD(net.parameters(), lr=0.1), net=None):
        super().__init__()
        self.net = net or nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
        self.optimizer = optimizer(self.net)
        self.step = step

    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y)

    def forward(self, x, y):
        return self.step(self, x, y)


def usual_step(self, x, y):
    self.optimizer.zero_grad()
    loss = self.loss(x, y)
    loss.backward()
    self.optimizer.step()
    return loss.detach()


def condition(model):
    """Return all that training changes, in a form that `assert_close` takes."""
    tensors = dict(model.state_dict(keep_vars=True))
    optimizer = model.optimizer.state_dict()
    return copy.deepcopy(
        {
            "tensors": {name: x.detach() for name, x in tensors.items()},
            "gradients": {name: x.grad for name, x in tensors.items()},
            "flags": [(x.requires_grad, x.is_leaf) for x in tensors.values()],
            "modes": [each.training for each in model.modules()],
            "state": optimizer["state"],
            "settings": list(repr(optimizer["param_groups"]).encode()),
        }
    )


def check_training(model, batches=None, shapes=(ROWS, ROWS), on_xla=False, tolerance=2e-5):
    """The export leaves `model` alone, and then gives what it does in each call. Returns the artifact."""
    batches = batches or [rows(count) for count in (4, 1, 8, 3, 4)]
    before = condition(model)
    program = export_to_stablehlo(model, batches[0], dynamic_shapes=shapes)
    torch.testing.assert_close(condition(model), before, rtol=0, atol=0)
    artifact = program if on_xla else to_tflite(program)
    for batch in batches:
        torch.testing.assert_close(artifact(*batch), model(*batch), rtol=tolerance, atol=tolerance)
    state, learnt = artifact.state, model.state_dict()
    changed = {name: x for name, x in learnt.items() if not torch.equal(x, before["tensors"][name])}
    got = {name: state[name] for name in changed if name in state or name in dict(model.named_parameters())}
    torch.testing.assert_close(got, {name: changed[name] for name in got}, rtol=tolerance, atol=tolerance)
    return artifact
