"""The walk over a StableHLO graph, and the table of handlers that it consults."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import numpy as np

from lowering.ir import (
    FLOAT32,
    INT32,
    INT64,
    Builder,
    Graph,
    Obstacle,
    Op,
    Tensor,
    Trait,
    Unsupported,
    dtypes,
)
from lowering.ir.dtypes import UINT32, UINT64
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Value
from lowering.tflite.legalize import views
from lowering.tflite.legalize.views import View
from lowering.tflite.profiles import Profile
from shape_inference import SizeEnv

# `handler(legalizer, op, *operands)` gives a view or several. None asks for a composite's decomposition.
Handler: TypeAlias = Callable[..., "View | Sequence[View] | None"]
_Function = TypeVar("_Function", bound=Callable[..., Any])

HANDLERS: dict[str, Handler] = {}
WIDEN = 'leave out narrow_64bit, and use target="cpu"'


def handles(*names: str) -> Callable[[_Function], _Function]:
    """Register the handler of some ops or composites."""

    def register(handler: _Function) -> _Function:
        assert HANDLERS.keys().isdisjoint(names), f"one of {names} already has a handler"
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def expands(name: str) -> Callable[[_Function], _Function]:
    """Register `formula(builder, *operands)`, which builds an op without attributes from simpler ones."""

    def register(formula: _Function) -> _Function:
        handles(name)(lambda c, op, *operands: c.expand(formula, *operands))
        return formula

    return register


class Legalizer:
    """Turns the ops of a graph into LiteRT's.

    Tensors are computed as bool, int32, int64 or float32, and rounded to their own dtype after each op.
    """

    def __init__(self, sizes: SizeEnv, profile: Profile, narrow: bool, keep_nan: bool) -> None:
        self.sizes = sizes
        self.narrow = narrow
        self.keep_nan = keep_nan
        self.repack_cache = True  # False makes a key-value cache the left operand of its products
        self.e = Emitter(sizes, profile)
        self.views: dict[Tensor, View] = {}
        self.obstacles: list[Obstacle] = []
        self.exact: Collection[Op] = ()  # the ops whose last bit something magnifies
        self.inputs: Collection[Value] = ()  # of the signature
        self.results: Collection[Tensor] = ()

    def compute_dtype(self, dtype: np.dtype) -> np.dtype:
        """Return the dtype in which LiteRT's kernels compute on tensors of `dtype`."""
        if dtype == UINT64:
            raise Unsupported("LiteRT has no kernels for uint64", "use int64 here")
        if dtype in dtypes.NARROW:
            return dtypes.NARROW[dtype] if self.narrow else dtype
        if dtypes.is_float(dtype):
            return FLOAT32
        if dtypes.is_integer(dtype):
            return INT64 if dtype == UINT32 else INT32
        return dtype

    def storage_dtype(self, dtype: np.dtype) -> np.dtype:
        """Return the dtype that the file stores, which is `dtype` itself unless that is narrowed."""
        return self.compute_dtype(dtype) if dtype.itemsize >= 8 else dtype

    def rounded(self, x: Value, dtype: np.dtype) -> Value:
        """Return `x` in the compute dtype of `dtype`, with only values that `dtype` can hold."""
        compute_dtype = self.compute_dtype(dtype)
        stored = self.e.cast(self.e.cast(x, compute_dtype), self.storage_dtype(dtype))
        return self.e.cast(stored, compute_dtype)

    def dense(self, view: View) -> Value:
        return views.dense(self.e, view)

    def inline(self, graph: Graph, arguments: Sequence[View]) -> list[View]:
        """Legalise a graph as part of the current op."""
        self.views.update(zip(graph.parameters, arguments, strict=True))
        for op in graph.ops:
            self._legalize(op)
        return [self.views[x] for x in graph.results]

    def run(self, graph: Graph, arguments: Sequence[View]) -> list[View]:
        """Legalise the user's ops. One that fails is noted, so that all are reported at once."""
        outer = self.e.location
        self.views.update(zip(graph.parameters, arguments, strict=True))
        for op in graph.ops:
            self.e.location = op.location
            try:
                self._legalize(op)
            except Unsupported as error:
                self.obstacles.append(Obstacle(op.location, error.reason, error.fix))
                for x in op.results:  # placeholders let the walk go on
                    dtype = INT64 if x.element == UINT64 else self.compute_dtype(x.element)
                    self.views[x] = View.plain(self.e.parameter(dtype, x.shape))
        self.e.location = outer
        return [self.views[x] for x in graph.results]

    def expand(self, formula: Callable[..., Any], *operands: View) -> Any:
        """Legalise what `formula(builder, *tensors)` builds, and return a view for each of its results."""
        b = Builder(self.sizes)
        made = formula(b, *(b.parameter(x.value.dtype, x.shape) for x in operands))
        is_single = isinstance(made, Tensor)
        # Even a narrowed file computes uint32 as int64.
        with self.wide(is_needed=any(x.value.dtype == INT64 for x in operands)):
            results = self.inline(b.finish([made] if is_single else made), operands)
        return results[0] if is_single else results

    @contextmanager
    def wide(self, is_needed: bool = True) -> Iterator[None]:
        """Keep 64 bits for a while, even in a narrowed file."""
        outer = self.narrow
        if is_needed:
            self.narrow = False
        try:
            yield
        finally:
            self.narrow = outer

    @contextmanager
    def subgraph(self) -> Iterator[Emitter]:
        """Send the nodes to a new emitter for a while, for the body of a loop or a branch."""
        outer = self.e
        self.e = Emitter(self.sizes, outer.profile, outer)
        try:
            yield self.e
        finally:
            self.e = outer

    def _legalize(self, op: Op) -> None:
        made = self._results(op, [self.views[x] for x in op.operands])
        results = [made] if isinstance(made, View) else made
        for x, view in zip(op.results, results, strict=True):
            if not op.has(Trait.COPIES) or op.kind == "hlo_export.cumsum":
                view = view.holding(self.rounded(view.value, x.element))
            self.views[x] = dataclasses.replace(view, shape=x.shape)

    def _results(self, op: Op, operands: Sequence[View]) -> View | Sequence[View]:
        """Return the results of `op` from its handler, or else from its decomposition."""
        if op.results and all(0 in x.shape for x in op.results):
            return [self._empty(x) for x in op.results]
        has_empty = op.name == "composite" and any(0 in x.shape for x in op.operands)
        handler = None if has_empty else HANDLERS.get(op.kind)
        if handler and (made := handler(self, op, *operands)) is not None:
            return made
        if op.name == "composite":
            return self.inline(op.regions[0], operands)
        raise Unsupported(f"LiteRT has no builtin op for stablehlo.{op.name}")

    def _empty(self, x: Tensor) -> View:
        return View(self.e.constant(0, self.compute_dtype(x.element)), (None,) * x.rank, x.shape)
