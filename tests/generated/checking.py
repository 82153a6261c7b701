"""Building the model of a seed, and comparing a run of calls of its export with one of eager PyTorch."""

import collections
import functools
import itertools
import linecache
import random
import re
import warnings

import torch
from torch.export import Dim

from hlo_export import ExportError, SizeLimitWarning
from tests.generated import compositions, joins, loops, observations, python, state, wide
from tests.harness import Case, Function, assert_matches, f32, runnable

GENERATORS = {
    "ops": compositions,
    "python": python,
    "observations": observations,
    "joins": joins,
    "loops": loops,
    "state": state,
    "wide": wide,
}
_ROWS, _MANY_ROWS, _COLUMNS = Dim("n", min=1, max=4), Dim("n", min=1, max=5000), Dim("m", min=1, max=6)
_IMPORTS = """
import array, collections, contextlib, functools, math, types
import numpy as np, torch, torch.nn.functional as F
"""


def source_of(kind, seed):
    lines = []
    for number, body in enumerate(GENERATORS[kind].layers(random.Random(seed))):
        lines += [f"class Layer{number}(Base):", "    shared = 0", "    def forward(self, x):"]
        lines += [f"        {line}" for line in [*body, "return x"]]
    return "".join(f"{line}\n" for line in lines)


class _Slots:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


class _Base(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = torch.nn.Parameter(torch.tensor([[[0.5, -1.0, 0.25]], [[1.0, 0.125, 0.75]]]))
        self.count, self.last, self.row, self.log = 0, None, [0], []
        self.table, self.cache, self.counter = {"count": 0}, {}, collections.Counter(count=0)
        self.slots, self.bound = _Slots(), functools.partial(print, [0])
        self.gate = Function(lambda x, step: step(x))
        self.recent = collections.deque(maxlen=2)


def _model(source, name):
    """Each model has classes and globals of its own, since they may hold state."""
    scope = {"__name__": name, "Base": _Base}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(_IMPORTS, scope)
    exec(compile(source, name, "exec"), scope)
    return torch.nn.Sequential(*(layer() for key, layer in scope.items() if key.startswith("Layer")))


def _shapes(source, rows, generator):
    """Return the shapes of a run of calls: all there are, or else the likeliest to go wrong."""
    columns = range(1, _COLUMNS.max + 1)
    if rows is _ROWS:
        shapes = list(itertools.product(range(1, rows.max + 1), columns))
    else:
        constants = {int(digits) for digits in re.findall(r"\d+", source)}
        counts = {n * factor + step for n in constants for factor in (1, 2) for step in (-1, 0, 1)}
        counts |= {1, rows.max, *generator.sample(range(1, rows.max), 4)}
        shapes = [(n, generator.choice(columns)) for n in sorted(counts) if 1 <= n <= rows.max]
    shapes += generator.sample(shapes, 4)
    return generator.sample(shapes, len(shapes))


def check(kind, seed, target):
    """Raises an `ExportError` or the warning if some size is not served that should be."""
    source, name = source_of(kind, seed), f"{kind}_{seed}.py"
    rows = _MANY_ROWS if kind == "wide" else _ROWS
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", SizeLimitWarning)
            run = runnable(Case(_model(source, name), f32(rows, _COLUMNS)), target)
    except (ExportError, SizeLimitWarning) as refusal:
        if "# stale" in source and "which a later call reads" in str(refusal):
            return
        raise
    eager = _model(source, name)
    for number, shape in enumerate(_shapes(source, rows, random.Random(seed))):
        x = torch.randn(shape, generator=torch.Generator().manual_seed(100 * seed + number))
        with torch.no_grad():
            wanted = eager(x.clone())
        assert_matches(run(x), wanted, rtol=1e-3, atol=1e-4 * max(1, wanted.abs().max().item()))
