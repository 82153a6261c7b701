"""Whatever Python can observe of a size or a traced tensor is as in eager, or is refused with the line."""

import collections
import copy
import dataclasses
import enum
import functools
import json
import math
import numbers
import operator
import pickle
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from hlo_export import CaptureError
from tests.harness import Case, check, check_every_size, f32

N = Dim("n", min=1, max=7)
WIDE = Dim("n", min=1, max=100_000)
SETTINGS = {"gains": [{2: 10, 5: 20}], "kept": {0, 2}, "names": {"n2": 3, "n11": 4}}
Named = enum.Enum("Named", {"PAIR": 2, "HANDFUL": 5})
Size = collections.namedtuple("Size", "rows columns")


class Settings:
    layers = nn.ModuleDict({"2": nn.Tanh(), "40000": nn.Sigmoid()})
    scale_5 = 7

    @property
    def gains(self):
        return SETTINGS["gains"][0]

    def __getitem__(self, key):
        return 2 if type(key) is int else 3


@dataclasses.dataclass(frozen=True)
class Key:
    rows: int


@functools.singledispatch
def by_type(value):
    return 1


by_type.register(int, lambda value: 2)


@functools.cache
def ramp(length):
    return torch.arange(length).sum()


def added_one_by_one(x):
    seen = set()
    for each in (len(x), 2, x.shape[1], 2):
        seen.add(each)
    return len(seen)


def stored_then_found(x):
    table = {}
    table[len(x)] = 5
    table[3] = 7
    return table[len(x)] + 10 * len(table) + 100 * table.get(5, 0)


def matched(x):
    match len(x):
        case 2 | 3:
            return 5
        case int(n) if n > 5:
            return 6
    return 7


def named_size(x):
    try:
        return len(Named(len(x)).name)
    except ValueError:
        return 0


def named_attribute(x):
    return getattr(Settings, f"scale_{len(x)}", 1) + 10 * hasattr(Settings, "scale_" + str(len(x) + 1))


def version_grows(x):
    y = x.clone()
    before = y._version
    y.add_(1)
    return y._version - before


def written_through_numpy(x):
    ones, array = torch.ones(2), np.zeros(2, np.float32)
    ones.numpy()[0] = 5
    shared = torch.from_numpy(array)
    array[0] = 7
    shared.add_(20)
    return (ones + shared).sum() + float(array[1])


# These also convert over a range that is too wide for a path for each size.
ON_ANY_RANGE = {
    "nested-dict": lambda x: SETTINGS["gains"][0].get(len(x), 1),
    "property": lambda x: Settings().gains.get(len(x), 1),
    "literal-dict": lambda x: {2: 10, 5: 20}.get(len(x), 1),
    "subscript": lambda x: collections.defaultdict(int, {2: 10})[len(x)],
    "tuple-key": lambda x: {(2, 2): 5, (5, 2): 6}.get(x.shape, 1),
    "named-tuple-key": lambda x: {(2, 2): 5}.get(Size(*x.shape), 1),
    "float-key": lambda x: {0.5: 10, 1.0: 20}.get(len(x) / 4, 1),
    "set": lambda x: len(x) in set([2, 5]),  # noqa: C405
    "large-set": lambda x: len(x) in set(range(2, 900, 3)),
    "range": lambda x: len(x) in range(2, 9000, 3),
    "plain-in-symbolic": lambda x: 5 in {len(x), len(x) + 1},
    "distinct": lambda x: len({len(x), 2, x.shape[1] + 3}),
    "distinct-shapes": lambda x: len(set(each.shape for each in (x, x[:2]))),  # noqa: C401
    "comprehension": lambda x: len({n: 0 for n in (2, len(x))}),  # noqa: C420
    "counter": lambda x: collections.Counter([len(x), 2, 2])[2],
    "add": added_one_by_one,
    "store": stored_then_found,
    "keys": lambda x: len(x) in Settings().gains.keys(),  # noqa: SIM118
    "mapped-get": lambda x: sum(map(collections.Counter({2: 4}).__getitem__, x.shape)),
    "lru-cache": lambda x: ramp(len(x)) > 9,
    "tensor-type": lambda x: type(x) is torch.Tensor and x.__class__ == torch.Tensor,
    "type-name": lambda x: len(type(x).__name__) + len(type(len(x)).__name__),
    "mapped-type": lambda x: set(map(type, x.shape)) == {int},
    "shape-type": lambda x: type(x.shape) is torch.Size and x.shape.numel() > 5,
    "implicit-call": lambda x: Settings()[len(x)],
    "isinstance": lambda x: isinstance(len(x), numbers.Integral) + 2 * isinstance(len(x), torch.SymInt),
    "dispatch": lambda x: by_type(len(x)),
    "hasattr": lambda x: hasattr(len(x), "node") + 2 * hasattr(x, "content") + 4 * hasattr(len(x), "real"),
    "match": matched,
    "is-true": lambda x: (len(x) > 2) is True,
    "item-is-true": lambda x: (x.sum() > 0).item() is True,
    "count-is-false": lambda x: (len(x[x > 0]) > 1) is False,
    "item-types": lambda x: (type(x.argmax().item()) is int) + 2 * (type(x.any().item()) is bool),
    "same-int": lambda x: x.shape[0] is x.shape[1],
    "predicted-class": lambda x: int(x.flatten()[:2].argmax()) in SETTINGS["kept"],
    "layer-by-name": lambda x: str(len(x)) in Settings.layers,
    "f-string-key": lambda x: SETTINGS["names"].get(f"n{len(x)}", 1),
    "percent-key": lambda x: SETTINGS["names"].get("n%d" % len(x), 1),  # noqa: UP031
    "joined-text": lambda x: "x".join(map(str, x.shape)) == "5x2",
    "text-in-list": lambda x: "{}".format(len(x)) in ["2", "5"],  # noqa: UP032
    "two-texts": lambda x: f"{len(x)}," != f"{x.shape[1] + len(x[:3])},",
    "shape-text": lambda x: str(x.shape) == "torch.Size([2, 2])",
    "attribute-name": named_attribute,
    "message": lambda x: isinstance(ValueError("%d by %.1f: %s" % (len(x), x.sum(), x.shape)), ValueError),  # noqa: UP031
    "numpy-memory": written_through_numpy,
    "version": version_grows,
    "set-algebra": lambda x: len({len(x), 1} & {2, 3}) + 2 * ({len(x)} == {5}) + 4 * {len(x)}.issubset([6]),
    "dataclass-key": lambda x: {Key(2): 5}.get(Key(len(x)), 1),
    "operator": lambda x: operator.contains({2, 5}, len(x)),
    "enum": named_size,
    "numpy-tensor": lambda x: torch.tensor(np.sqrt(len(x))).dtype == torch.float64,
    "frozen-set-key": lambda x: {frozenset([2, 5]): 3}.get(frozenset(x.shape), 1),
    "key-function": lambda x: max([2, 5], key=collections.defaultdict(int, {len(x): 4}).__getitem__),
    "text-in-iterator": lambda x: ("5" in map(str, x.shape)) + 2 * (str(len(x)) in {"a": "2"}.values()),
    "padded-message": lambda x: len(
        ValueError(f"{'n' + str(len(x)):>4}" + "{:>{}}".format("a", len(x))).args
    ),
    "class-by-name": lambda x: getattr(x, "__class__") is torch.Tensor,  # noqa: B009
    "same-tensor": lambda x: (x.flatten(1) is x) + 2 * (+x is x),
    "list-index": lambda x: [2, 3, 5][x[0].argmax()],
    "numpy-methods": lambda x: np.ceil(len(x) / 3).astype(int) + np.sqrt(len(x)).item(),
    "copy": lambda x: copy.deepcopy([len(x)])[0] + copy.copy(len(x)).real,
}
ON_SHORT_RANGES = {
    "hash": lambda x: hash(len(x)),
    "set-order": lambda x: next(iter({len(x), 4})),
    "digits": lambda x: len(str(len(x) * 3)),
    "parsed": lambda x: int(f"{len(x)}0") + float(str(len(x) / 2)),
    "padded": lambda x: f"{len(x):02d}" == "05",
    "suffix": lambda x: f"{len(x) * 5}".endswith("0") + 2 * ("1" in str(len(x) * 3)),
    "ordered-text": lambda x: str(len(x) * 2) < "3",
    "regular-expression": lambda x: bool(re.fullmatch(r"\d\d", repr(len(x) * 3))),
    "characters": lambda x: sum(int(digit) for digit in str(len(x) * 7)),
    "bool-text": lambda x: len(str(len(x) > 2)) + len(f"{(x.sum() > 0).item()}"),
    "int-methods": lambda x: len(x).bit_count() + len(x).to_bytes(1, "big")[0],
    "pickle": lambda x: pickle.loads(pickle.dumps(len(x))),
    "nested-set": lambda x: [{len(x)}] == [{5}],
    "counter-sum": lambda x: (collections.Counter([len(x)]) + collections.Counter([2]))[2],
    "greatest-text": lambda x: (
        int(max(str(n) for n in (len(x) * 3, 5))) + sorted([len(x) * 3, 5], key=str)[0]
    ),
    "mapped-text": lambda x: max(map(len, map(str, [len(x) * 3, 2]))),
    "padded-text": lambda x: (f"{'n' + str(len(x)):>3}" == " n5") + len("{:.1}".format(str(len(x) * 3))),  # noqa: UP032
    "keyword": lambda x: (lambda at5=1, **rest: at5)(**{f"at{len(x)}": 2}),
    "eval": lambda x: eval(f"len(x) + {len(x)}"),
    "libraries": lambda x: np.round(len(x) / 2) + pow(len(x), 2, 5) + len(json.dumps(x.shape)),
    "ratio": lambda x: (len(x) / 4).as_integer_ratio()[1],
    "numpy-scalar": lambda x: np.isscalar(len(x)) + math.gcd(len(x), 6),
}


def scaled(number):
    return lambda x: x.sum() * 0 + number(x)


@pytest.mark.parametrize("number", ON_ANY_RANGE.values(), ids=list(ON_ANY_RANGE))
def test_an_observation_is_exact_on_a_wide_range(number):
    case = Case(scaled(number), f32(WIDE, 2))
    check(case, "tflite", places=[{"n": n} for n in (1, 2, 3, 4, 5, 6, 11, 899, 40_000)])


@pytest.mark.parametrize("number", ON_SHORT_RANGES.values(), ids=list(ON_SHORT_RANGES))
def test_any_other_is_a_path_for_each_value(number):
    check_every_size(Case(scaled(number), f32(N, 2)), "tflite")


def test_code_without_source_gets_its_hooks():
    scope = {}
    exec("def number(x):\n    return {2: 10, 5: 20}.get(len(x), 1) + (type(len(x)) is int)", scope)
    check_every_size(Case(scaled(scope["number"]), f32(N)), "tflite")


def test_a_property_that_only_some_values_reach_gets_its_hooks():
    class Lazy:
        def __init__(self, x):
            self.x = x

        @property
        def gain(self):
            return 2 if type(self.x) is torch.Tensor else 3

    program = Case(lambda x: x * Lazy(x).gain if x.max() > 100 else x, f32(N)).export()
    assert program(torch.tensor([200.0])).tolist() == [400]


def test_a_tensors_text_is_refused_once_it_is_read():
    with pytest.raises(CaptureError, match=r"(?s)as text.*test_observations\.py.*nan"):
        Case(lambda x: x * ("nan" in str(x)), f32(N)).export()


def test_code_that_cannot_take_a_size_is_not_called_the_models_fault():
    with pytest.raises(CaptureError, match=r"(?s)runs in PyTorch.*test_observations\.py.*to_bytes"):
        Case(lambda x: x * int.to_bytes(x.shape[0], 1, "big")[0], f32(N)).export()


def test_a_model_that_fails_is_told_so_in_eagers_words():
    with pytest.raises(
        CaptureError, match=r"(?s)the model fails: RuntimeError: shape.*test_observations\.py"
    ):
        Case(lambda x: x.view(11), f32(N)).export()


def test_what_sees_through_a_stand_in_is_caught_by_the_eager_run():
    def revealing(x):
        return x * len(object.__repr__(x).split(".")[0])

    with pytest.raises(CaptureError, match=r"(?s)differs from the model at n=3.*object\.__repr__.*calls mul"):
        Case(revealing, f32(N)).export()


def test_a_copied_layer_is_no_difference():
    layer = nn.Linear(2, 2)
    check_every_size(Case(lambda x: copy.deepcopy(layer)(x), f32(N, 2)), "tflite")


def test_a_difference_on_one_path_is_caught_too():
    def revealing(x):
        return x if len(x) != 6 else x * len(object.__repr__(x).split(".")[0])

    with pytest.raises(CaptureError, match="differs from the model at n=6"):
        Case(revealing, f32(N)).export()
