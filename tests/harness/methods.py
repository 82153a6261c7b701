"""Models whose methods share state, and calling those in random orders beside the model itself."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

ROWS = Dim("rows", min=1, max=8)


class Calls(nn.Module):
    """What users wrote before a method could be exported."""

    def __init__(self, model, method, attribute="owner"):
        super().__init__()
        self.add_module(attribute, model)
        self.method, self.attribute = method, attribute

    def forward(self, *args):
        return getattr(getattr(self, self.attribute), self.method)(*args)


class Base(nn.Module):
    takes_rows = ("step", "peek")  # these methods take a matrix, and the others nothing
    methods = ("step", "peek", "reset")

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mix = nn.Linear(4, 4)
        self.register_buffer("level", torch.ones(4))
        self.eval()

    def step(self, x):
        self.level.mul_(0.5).add_(self.mix(x).mean(0))
        return x + self.level

    def peek(self, x):
        return self.mix(x) * self.level

    def reset(self):
        self.level.zero_()


class Rebinds(Base):
    def reset(self):
        self.level = torch.zeros(4)


class Counts(Base):
    def __init__(self):
        super().__init__()
        self.count = 0

    def step(self, x):
        self.count += len(x)
        return super().step(x) / self.count

    def peek(self, x):
        return x * self.count if self.count > 6 else x + self.level

    def reset(self):
        self.count, self.level = 0, torch.zeros(4)


class ResetsToNone(Base):
    def step(self, x):
        if self.level is None:
            self.level = x.sum(0)
        else:
            self.level += x.sum(0)
        return x + self.level

    def peek(self, x):
        return x if self.level is None else x * self.level

    def reset(self):
        self.level = None


class Tied(Base):
    def __init__(self):
        super().__init__()
        self.twin = nn.Linear(4, 4)
        self.twin.weight = self.mix.weight

    def step(self, x):
        self.mix.weight.data.add_(x.mean(0), alpha=0.1)

    def peek(self, x):
        return self.twin(x)

    def reset(self):
        self.twin.weight.data.fill_(0.5)


class Switches(Base):
    """No method both reads and writes a place."""

    def __init__(self):
        super().__init__()
        self.mode, self.gain = "plain", 1.0

    def step(self, x):
        self.mode, self.gain, self.level = "gated", 2.5, x.amax(0)

    def peek(self, x):
        return (x if self.mode == "plain" else x * self.level) * self.gain

    def reset(self):
        self.mode = "plain"


class TestsAValue(Base):
    """By itself, `peek` would take the value for a constant, and have one path."""

    def peek(self, x):
        return x * self.level[0].item() if self.level.sum() > 1 else -x


class Folds(Base):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)
        self.eval()

    def step(self, x):
        self.conv.weight.data.add_(x.mean(0)[:, None], alpha=0.1)
        self.norm.running_var.add_(x.square().mean(0))

    def peek(self, x):
        scale = self.conv.weight.abs().max() / 127
        rounded = (self.conv.weight / scale).round() * scale
        return self.norm(self.conv(x.T[None]) + F.conv1d(x.T[None], rounded))

    def reset(self):
        self.norm.reset_running_stats()


class Caches(Base):
    """Both keep one table of the largest size so far, which is no state."""

    def __init__(self):
        super().__init__()
        self.table = None

    def positions(self, count):
        if self.table is None or len(self.table) < count:
            self.table = torch.arange(count)[:, None] / 4
        return self.table[:count]

    def step(self, x):
        return super().step(x + self.positions(len(x)))

    def peek(self, x):
        return super().peek(x * self.positions(len(x)))

    def reset(self):
        self.table = None
        self.level.zero_()


MODELS = [Base, Rebinds, Counts, ResetsToNone, Tied, Switches, TestsAValue, Folds, Caches]


def arguments(model, name, rows=3):
    return (torch.randn(rows, 4),) if name in model.takes_rows else ()


def examples(model):
    return {name: arguments(model, name) for name in model.methods}


def shapes(model):
    return {name: ({0: ROWS},) for name in model.takes_rows}


@torch.no_grad()
def assert_follows(artifact, model, count=24, sizes=(1, 2, 8), **tolerance):
    generator = random.Random(0)
    for name in ["peek", *generator.choices(model.methods, [3, 3, 1], k=count)]:
        args = arguments(model, name, generator.choice(sizes))
        torch.testing.assert_close(artifact[name](*args), getattr(model, name)(*args), **tolerance)
