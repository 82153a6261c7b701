"""Giving PyTorch's optimisers, for the length of an export, the state that their first step would make.

It is then like any other tensor that the model writes, and the first step needs no branch of its own. The
state of any other optimiser is carried by `variables.py`.
"""

import contextlib
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import optim

from hlo_export.capture import updates
from hlo_export.capture.internals import MAKE_OPTIMIZER_STATE, UPDATE_PREFIX
from hlo_export.capture.patches import Patches
from hlo_export.capture.places import Globals, is_a
from hlo_export.capture.tracing.call_log import unlogged
from hlo_export.capture.tracing.frames import is_model_file
from hlo_export.capture.tracing.signals import running
from lowering.aten.internals import outside_modes

# These only choose among kernels for the same update, and the plain one needs no ops of its own.
_KERNEL_FLAGS = ("foreach", "fused")
_UPDATES: dict[type, Any] = {optim.RAdam: updates.radam, optim.Adafactor: updates.adafactor}


@contextlib.contextmanager
def prepared(optimizer: optim.Optimizer, name: str, holders: Iterable[Any]) -> Iterator[None]:
    """The model reaches the optimiser through these `holders`, the last of which has it by that `name`."""
    if isinstance(optimizer, optim.LBFGS):
        with optimizer.register_step_pre_hook(_refuse_lbfgs):
            yield
        return
    if not _is_stock(optimizer):
        yield
        return
    state = {weight: dict(entries) for weight, entries in optimizer.state.items()}
    groups = [(group, dict(group)) for group in optimizer.param_groups]
    # Code that looks into the state could tell that it was made early.
    is_read = any({name, "state"} <= names for holder in holders for names in _names_in_code_of(holder))
    try:
        with outside_modes(), torch.no_grad():
            for group in optimizer.param_groups:
                group.update({flag: False for flag in _KERNEL_FLAGS if flag in group})
                for weight in group["params"]:
                    if weight.requires_grad and not (is_read or optimizer.state.get(weight)):
                        _make_state(optimizer, group, weight)
        is_early = any(entries and not state.get(weight) for weight, entries in optimizer.state.items())
        with _with_own_update(optimizer), _state_hidden(optimizer) if is_early else contextlib.nullcontext():
            yield
    finally:
        for group, settings in groups:
            group.update(settings)
        for weight in list(optimizer.state):
            if weight not in state:
                del optimizer.state[weight]
            elif not state[weight]:
                optimizer.state[weight].clear()


@contextlib.contextmanager
def _state_hidden(optimizer: optim.Optimizer) -> Iterator[None]:
    """Refuse any other code that looks into the state, such as a helper that is given the optimiser."""

    def state(self: Any) -> Any:
        if self is optimizer and running.tracer is not None:
            frames = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
            code = next(code for code in frames if code is not state.__code__)
            if is_model_file(code.co_filename) or code.co_name == "state_dict":
                reason = "this reads the state of an optimiser that has not taken a step yet"
                raise running.tracer.b.refusal(reason, "take one step before the export")
        return outer.fget(self) if outer else vars(self)["state"]

    outer = vars(optim.Optimizer).get("state")
    hidden = property(state, lambda self, value: vars(self).update(state=value))
    with Patches() as patches:
        patches.set(optim.Optimizer, "state", hidden)
        yield


@contextlib.contextmanager
def _with_own_update(optimizer: optim.Optimizer) -> Iterator[None]:
    """Eager runs keep PyTorch's, so that `verify` compares the two."""
    own = next((update for kind, update in _UPDATES.items() if isinstance(optimizer, kind)), None)
    if own is None:
        yield
        return
    module, name = sys.modules[type(optimizer).step.__module__], UPDATE_PREFIX + own.__name__
    stock = getattr(module, name)

    @unlogged
    def update(*args: Any, **options: Any) -> None:
        (stock if running.tracer is None else own)(*args, **options)

    setattr(module, name, update)
    try:
        yield
    finally:
        setattr(module, name, stock)


def _refuse_lbfgs(*arguments: Any) -> None:
    if running.tracer is not None:
        reason = "LBFGS loops on the loss's values, and keeps a history that grows"
        raise running.tracer.b.refusal(reason, "use another optimiser")


def _names_in_code_of(holder: Any) -> Iterator[set[str]]:
    """Yield the names that each of the model's functions uses, if `holder` is one or has it as a method."""
    if is_a(holder, Globals):
        yield set(holder.names)
    methods = (each for kind in type(holder).__mro__ for each in vars(kind).values())
    for function in (holder, *methods):
        code = getattr(inspect.unwrap(function), "__code__", None) if is_a(function, FunctionType) else None
        if code is not None and is_model_file(code.co_filename):
            yield {*code.co_names, *code.co_freevars}


def _is_stock(optimizer: optim.Optimizer) -> bool:
    methods = (getattr(type(optimizer), name, None) for name in ("step", MAKE_OPTIMIZER_STATE))
    is_set_up = "param_groups" in vars(optimizer)
    return is_set_up and all(getattr(each, "__module__", "").startswith("torch.optim.") for each in methods)


def _make_state(optimizer: optim.Optimizer, group: dict[str, Any], weight: torch.Tensor) -> None:
    if isinstance(optimizer, optim.SGD):
        # Its first step stores the gradient itself. Without dampening, a step from zeros does too.
        if group["momentum"] and not group["dampening"]:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return
    make = getattr(optimizer, MAKE_OPTIMIZER_STATE)
    lists: list[list[Any]] = [[] for _ in inspect.signature(make).parameters][1:]
    gradient = weight.grad
    weight.grad = weight.detach()  # it skips a weight without one, and reads only the type
    try:
        make({**group, "params": [weight]}, *lists)
    finally:
        weight.grad = gradient
