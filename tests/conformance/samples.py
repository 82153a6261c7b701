"""OpInfo's samples as modules, and the same samples at other sizes."""

import functools
import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

_POOL = 200  # some entries have thousands of samples
_UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


@functools.cache
def entries(dtype: torch.dtype) -> dict[str, Any]:
    """The OpInfo entries that run on the CPU with `dtype`, by name."""
    return {info.full_name: info for info in database.op_db if dtype in info.supported_dtypes("cpu")}


class Sample(torch.nn.Module):
    """One call of an op. Every tensor among its arguments is an input of the module."""

    def __init__(
        self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        super().__init__()
        leaves, self.layout = pytree.tree_flatten((tuple(args), dict(kwargs)))
        self.name, self.function, self.args, self.kwargs = name, function, args, kwargs
        self.inputs = tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
        self.fixed = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        leaves = [self.fixed[i] if i in self.fixed else next(given) for i in range(self.layout.num_leaves)]
        args, kwargs = pytree.tree_unflatten(leaves, self.layout)
        # OpInfo seeds its random ops and restores the generator, which would hide that they are random.
        with mock.patch.object(database, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k)):
            return pytree.tree_leaves(self.function(*args, **kwargs))

    def __str__(self) -> str:
        shapes = (f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in self.inputs)
        leaves = [self.fixed[i] if i in self.fixed else next(shapes) for i in range(self.layout.num_leaves)]
        return str(pytree.tree_unflatten(leaves, self.layout)).replace("'", "")


def copies(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return tuple(x.detach().clone() for x in tensors)


def nature_of(sample: Sample) -> str:
    before = torch.get_rng_state()
    try:
        results = sample(*copies(sample.inputs))
    except Exception:  # such as an op that needs CUDA
        return "fails"
    if any(result is NotImplemented for result in results):  # an operator's way to fail
        return "fails"
    if not torch.equal(before, torch.get_rng_state()):
        return "random"
    sizes = [x.numel() for x in (*sample.inputs, *results) if isinstance(x, torch.Tensor)]
    return "empty" if 0 in sizes else "sizeable" if max(sizes, default=0) > 1 else "tiny"


def deterministic_samples(name: str, dtype: torch.dtype, seed: int) -> list[tuple[int, Sample]]:
    """An entry's samples with their numbers, shuffled. One that has an axis to vary comes first."""
    info = entries(dtype)[name]
    torch.manual_seed(seed)
    pool = itertools.islice(info.sample_inputs("cpu", dtype), _POOL)
    samples = [Sample(info.name, info.op, (each.input, *each.args), each.kwargs) for each in pool]
    natures = [nature_of(sample) for sample in samples]
    if name in _UNINITIALISED or ("random" in natures and "sizeable" not in natures):
        return []
    numbers = [i for i, nature in enumerate(natures) if nature not in ("fails", "random")]
    random.Random(f"{name} {seed}").shuffle(numbers)
    first = [i for i in numbers if natures[i] == "sizeable"][:1]
    return [(i, samples[i]) for i in dict.fromkeys(first + numbers)]


def resized(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The leading corner of `x`, extended where needed by other values from the same range."""
    generator = torch.Generator().manual_seed(0)
    if x.numel() == 0:
        return x.new_zeros(shape)
    if x.is_floating_point():
        low, high = x.nan_to_num(0, 0, 0).aminmax()
        result = low + (high - low) * torch.rand(shape, generator=generator).to(x.dtype)
    else:
        result = x.flatten()[torch.randint(x.numel(), tuple(shape), generator=generator)]
    corner = tuple(slice(min(old, new)) for old, new in zip(x.shape, shape, strict=True))
    result[corner] = x[corner]
    return result
