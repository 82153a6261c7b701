"""The ints, floats and bools that the model computes from sizes. They behave as Python's do."""

from __future__ import annotations

import builtins
import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy
import torch
from bytecode import BinaryOp

from hlo_export.capture.tracing import parts, reals
from hlo_export.capture.tracing.bools import Bool, Flag
from hlo_export.capture.tracing.frames import is_model_file
from hlo_export.capture.tracing.number_base import Number, is_number, kind_of, plain
from hlo_export.capture.tracing.reals import formula
from hlo_export.capture.tracing.watcher import paused
from lowering.aten.fx.locations import is_users
from lowering.aten.internals import SYMBOLIC_NUMBERS, expression_of
from lowering.aten.numbers.operations import compute_on_arrays
from lowering.aten.numbers.symbols import NotASize
from shape_inference import (
    Size,
    evaluate,
    floordiv,
    format_size,
    le,
    maximum,
    minimum,
    mod,
    names_in,
    ne,
)
from shape_inference.conditions import COMPARISONS

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

__all__ = ["Bool", "Extreme", "Flag", "Float", "Int", "Number", "as_float", "combine", "kind_of", "plain"]

_RELATIONS = {"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le, "gt": sympy.Gt, "ge": sympy.Ge}
_ON_SIZES: dict[str, Callable[[Size, Size], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": floordiv,
    "mod": mod,
    "max": maximum,
    "min": minimum,
}
_ON_FLOATS = {"add": "Add", "mul": "Mul", "truediv": "FloatTrueDiv", "pow": "FloatPow", "mod": "PythonMod"}
_ON_FLOATS |= {"floordiv": "FloorDiv", "max": "Max", "min": "Min"}
_INPLACE_MULTIPLY = BinaryOp.INPLACE_MULTIPLY
FUNCTIONS = ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tanh")


def as_float(value: Any) -> Any:
    if isinstance(value, Bool):
        return float(value.plain())
    if isinstance(value, Int):
        return Float(value.tracer, formula("ToFloat", expression_of(value)))
    if isinstance(value, Float):
        return Float(value.tracer, value.formula) if value.numpy_type else value
    return torch.sym_float(value)


def hypot(*sides: Any) -> Float:
    """`math.hypot` of some numbers, of which at least one is an `Int` or a `Float`."""
    if all(kind_of(x) is int for x in sides):  # their squares add up exactly
        return as_float(sum(x * x for x in sides)).apply("sqrt")
    tracer = next(x.tracer for x in sides if isinstance(x, Int | Float))
    with paused():
        return Float(tracer, formula("hypot", *(_formula_of(_operand(tracer, x)) for x in sides)))


def combine(name: str, left: Any, right: Any, *, in_numpy: bool = False) -> Any:
    """The operator of that name, or "max" or "min", on two numbers of which at least one is a `Number`."""
    if not (is_number(left) and is_number(right)):
        return NotImplemented
    with paused():
        numpy_type = _numpy_type(left, right) or (np.float64 if in_numpy else None)
        result = _combined(name, left, right, numpy_type)
    return Int(result.tracer, result.size, np.int64) if numpy_type and type(result) is Int else result


def as_numpy(value: Any, dtype: Any) -> Any:
    """Return a number as NumPy's scalar of that type."""
    kind = np.dtype(dtype).type
    if isinstance(value, Float | Int) and kind in (np.float32, np.float64):
        return Float(value.tracer, reals.in_precision(as_float(value).formula, kind), kind)
    if isinstance(value, Float | Int) and kind in (np.int32, np.int64):
        value = math.trunc(value)
        if isinstance(value, Int):
            return Int(value.tracer, value.size, kind)
    return np.asarray(plain(value)).astype(kind)[()]


def rounded_in_numpy(value: Any, decimals: int = 0) -> Any:
    """NumPy scales a float, rounds it and scales it back, whereas Python rounds its decimal digits."""
    if kind_of(value) is int and decimals >= 0:
        return as_numpy(value, getattr(value, "numpy_type", None) or np.int64)
    real = _numpy_type(value) or np.float64
    scaled, unit = as_numpy(value, real), real(10 ** abs(decimals))
    if decimals == 0:
        return as_numpy(round(scaled), real)
    if decimals > 0:
        return as_numpy(round(scaled * unit), real) / unit
    return as_numpy(as_numpy(round(scaled / unit), real) * unit, np.int64 if kind_of(value) is int else real)


def _numpy_type(*operands: Any) -> type | None:
    """Return the float type that NumPy's scalars among these give to a result, or None if there are none."""
    types = [type(x) if isinstance(x, np.generic) else getattr(x, "numpy_type", None) for x in operands]
    types = [each for each in types if each is not None]
    if not types:
        return None
    return np.float32 if np.result_type(*types) == np.float32 else np.float64


def _combined(name: str, left: Any, right: Any, numpy_type: type | None) -> Any:
    tracer = (left if isinstance(left, Number) else right).tracer
    left, right = (_operand(tracer, x) for x in (left, right))
    if numpy_type is None and (result := _with_zero_or_one(name, left, right)) is not None:
        return result
    if numpy_type is not np.float32 and (result := _scaled_extreme(name, left, right)) is not None:
        return result
    has_ours = any(isinstance(x, Number) for x in (left, right))
    if not has_ours or torch.SymInt in (type(left), type(right)):
        left, right = (torch.SymInt(x.node) if isinstance(x, Int) else x for x in (left, right))
        function = getattr(torch, f"sym_{name}") if name in ("max", "min") else getattr(operator, name)
        return function(left, right)
    if name in ("floordiv", "mod", "truediv") and isinstance(right, Int):
        tracer.b.require_in_python(ne(right.size, 0), ZeroDivisionError("Python divides by zero"))
    if name == "truediv" or isinstance(left, float | Float) or isinstance(right, float | Float):
        if name in ("and_", "or_", "xor", "lshift", "rshift"):
            return NotImplemented
        # Python compares and divides its ints exactly, where other operators make floats of them first.
        divides_ints = name == "truediv" and kind_of(left) is kind_of(right) is int
        keeps_ints = numpy_type is None and (name in _RELATIONS or divides_ints)
        formulas = (reals.in_precision(_formula_of(x, keeps_ints), numpy_type) for x in (left, right))
        return _on_floats(tracer, name, numpy_type, *formulas)
    sizes = [x.size if isinstance(x, Int) else x for x in (left, right)]
    if name in _RELATIONS:
        return tracer.truth(COMPARISONS[_RELATIONS[name].rel_op](*sizes))
    if name in ("max", "min"):  # often a size that a test has just pinned, such as a window's
        return tracer.number(tracer.b.settled(_ON_SIZES[name](*sizes)))
    if name in _ON_SIZES:
        return tracer.number(_ON_SIZES[name](*sizes))
    return _on_bits(name, left, right)


def _with_zero_or_one(name: str, left: Any, right: Any) -> Any:
    """Return `x * 1.0`, `x * 0.0` or `x + 0.0` where that is plain, and otherwise None."""
    number, x = (left, right) if type(left) is float else (right, left)
    if type(number) is not float or not isinstance(x, Int | Float):
        return None
    if name == "mul" and number == 1:
        return as_float(x)
    if name in ("mul", "add") and number == 0 and _is_positive(x):
        return number if name == "mul" else as_float(x)
    return None


def _scaled_extreme(name: str, left: Any, right: Any) -> Extreme | None:
    """Return a product with an `Extreme`, or a division by one, if that needs no test of its options."""
    extreme, other = (right, left) if type(right) is Extreme else (left, right)
    if type(extreme) is not Extreme or not _keeps_order(other):
        return None
    if name == "mul":
        return Extreme(extreme.name, [other * each for each in extreme.options])
    if name == "truediv" and extreme is right and _is_positive(extreme):
        return Extreme("max" if extreme.name == "min" else "min", [other / each for each in extreme.options])
    return None


def _is_positive(x: Any) -> bool:
    if type(x) is Extreme:
        return all(map(_is_positive, x.options))
    if isinstance(x, Int | Float):
        return x.tracer.symbols.is_positive(_formula_of(x))
    return type(x) in (int, float) and 0 < x < math.inf


def _keeps_order(factor: Any) -> bool:
    if isinstance(factor, Int):
        return factor.tracer.b.sizes.proves(le(0, factor.size))
    return type(factor) is not Extreme and _is_positive(factor)


def _operand(tracer: Tracer, value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bool | torch.SymBool):
        return int(bool(value))
    return tracer.adopted_number(value) if isinstance(value, SYMBOLIC_NUMBERS) else value


def _formula_of(value: Any, keeps_ints: bool = False) -> sympy.Basic:
    if keeps_ints and (isinstance(value, Int) or (isinstance(value, int) and abs(value) < 2**63)):
        return expression_of(value)
    return as_float(value).formula if isinstance(value, Number) else sympy.Float(float(value))


def _on_floats(tracer: Tracer, name: str, numpy_type: type | None, left: Any, right: Any) -> Any:
    if name in _RELATIONS:
        is_finite = all(math.isfinite(side) for side in (left, right) if side.is_number)
        if not is_finite and not reals.reads_values(tracer.symbols, left + right):
            return getattr(operator, name)(*(float(side) if side.is_number else 0 for side in (left, right)))
        test = _RELATIONS[name](left, right, evaluate=False)
        try:
            return tracer.truth(tracer.symbols.condition(test))
        except NotASize:
            return tracer.number(reals.compared(tracer.b, tracer.symbols, test))
    if name == "sub":
        name, right = "add", -right if right.is_number else formula("Mul", sympy.Float(-1), right)
    return _result(tracer, formula(_ON_FLOATS[name], left, right), numpy_type)


def _result(tracer: Tracer, expression: sympy.Basic, numpy_type: type | None) -> Float:
    """Return the float that an operation gives. Python raises errors where NumPy gives infinity or NaN."""
    if numpy_type is None:
        with paused():
            reals.raise_errors(tracer.b, tracer.symbols, expression)
    return Float(tracer, reals.in_precision(expression, numpy_type), numpy_type)


def _on_bits(name: str, left: Any, right: Any) -> Any:
    """Powers, shifts and masks, as the arithmetic that they stand for."""
    if name == "and_" and not isinstance(left, Int):
        left, right = right, left
    right = plain(right)
    if not isinstance(left, Int):
        return getattr(operator, name)(left, right)
    if name == "pow":
        return as_float(left) ** right if right < 0 else left.tracer.number(left.size**right)
    if name in ("lshift", "rshift") and right >= 0:
        return left * 2**right if name == "lshift" else left // 2**right
    if name == "and_" and (right + 1 if right >= 0 else -right).bit_count() == 1:
        return left % (right + 1) if right >= 0 else left - left % -right
    if name == "and_" and right > 0 and right.bit_count() == 1:
        return left // right % 2 * right
    return getattr(operator, name)(left.plain(), right)


class _Arithmetic(Number):
    def __bool__(self) -> bool:
        return bool(combine("ne", self, 0))

    def __neg__(self) -> Any:
        return combine("mul", -1, self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return combine("max", self, -self)

    def __divmod__(self, other: Any) -> Any:
        return combine("floordiv", self, other), combine("mod", self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return combine("floordiv", other, self), combine("mod", other, self)

    def __sym_float__(self) -> Any:
        return as_float(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        from hlo_export.capture.tracing import numpy_calls  # which builds on this module

        if method == "__call__" and not options:
            return numpy_calls.call(self.tracer, ufunc, inputs, {})
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    def __getattr__(self, name: str) -> Any:
        if self.numpy_type and name in ("item", "tolist"):
            return lambda: as_float(self) if isinstance(self, Float) else Int(self.tracer, self.size)
        if self.numpy_type and name == "astype":
            return functools.partial(as_numpy, self)
        return super().__getattr__(name)


def _comparison(name: str) -> Callable[[Number, Any], Any]:
    """A test on the Dims is decided at once, and gives the model a plain bool, which goes wherever one can.

    One on values is put off until it is used, since `torch._check` takes a bound from it.
    """

    def compare(x: Number, y: Any) -> Any:
        result = combine(name, x, y)
        if not isinstance(result, torch.SymBool):
            return result
        b = x.tracer.b
        is_on_dims = isinstance(result, Bool) and b.sizes.holds_for_example(result.condition) is not None
        file = sys._getframe(1).f_code.co_filename
        if is_on_dims and is_model_file(file) and not (b.in_region or b.exploration.example_only):
            return bool(result)
        x.tracer.has_deferred |= is_users(file)
        return result

    return compare


def _define(name: str, method: str, swapped: bool = False) -> None:
    setattr(_Arithmetic, method, lambda x, y: combine(name, *((y, x) if swapped else (x, y))))


for _name in "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor".split():
    _define(_name, f"__{_name.rstrip('_')}__")
    _define(_name, f"__r{_name.rstrip('_')}__", swapped=True)
for _name in _RELATIONS:
    setattr(_Arithmetic, f"__{_name}__", _comparison(_name))
for _name in ("max", "min"):
    _define(_name, f"__sym_{_name}__")


def _is_in_place(frame: types.FrameType) -> bool:
    """Whether it runs `*=`, which must change the list itself."""
    return frame.f_code.co_code[frame.f_lasti + 1] == _INPLACE_MULTIPLY


class Int(_Arithmetic, torch.SymInt):  # type: ignore[misc]
    kind = int

    def __init__(self, tracer: Tracer, size: sympy.Expr, numpy_type: type | None = None) -> None:
        self.tracer, self.size, self.numpy_type = tracer, size, numpy_type

    @functools.cached_property
    def node(self) -> Any:  # type: ignore[override]
        return self.tracer.dispatcher.numbers.wrap(self.size).node

    def plain(self) -> int:
        return self.tracer.b.static(self.size, "")

    def __index__(self) -> int:
        return self._read(int)

    def __mul__(self, other: Any) -> Any:
        frame = sys._getframe(1)
        if type(other) is list and is_model_file(frame.f_code.co_filename) and not _is_in_place(frame):
            return parts.repeated(self.tracer, other, self.size) or NotImplemented
        if (
            type(other) is tuple
            and all(map(torch.is_tensor, other))
            and is_model_file(frame.f_code.co_filename)
        ):
            items = parts.repeated(self.tracer, list(other), self.size)
            return tuple(items) if items else NotImplemented
        return combine("mul", self, other)

    __rmul__ = __mul__

    def __invert__(self) -> Any:
        return combine("sub", -1, self)

    def _whole(self, digits: int | None = None) -> Any:
        if digits is None or digits >= 0:
            return self
        unit = 10**-digits
        return (2 * self + unit - 1 + self // unit % 2) // (2 * unit) * unit  # half rounds to even

    __round__ = __floor__ = __ceil__ = __trunc__ = _whole

    def bit_length(self) -> int:
        count = 0
        while abs(self) >= 2**count:
            count += 1
        return count

    def __repr__(self) -> str:
        return self.tracer.texts.for_size(self, format_size(self.size))

    def text(self, template: str = "") -> str:
        return repr(self) if template in ("", "%d", "%i", "d") else super().text(template)


class Float(_Arithmetic, torch.SymFloat):  # type: ignore[misc]
    kind = float

    def __init__(self, tracer: Tracer, formula: sympy.Basic, numpy_type: type | None = None) -> None:
        self.tracer, self.formula, self.numpy_type = tracer, formula, numpy_type

    @functools.cached_property
    def node(self) -> Any:  # type: ignore[override]
        return self.tracer.dispatcher.numbers.node(self.formula, float)

    @property
    def reads_values(self) -> bool:
        return reals.reads_values(self.tracer.symbols, self.formula)

    def plain(self) -> float:
        if self.reads_values:
            raise self.tracer.b.refusal(
                "Python needs a tensor's value as a plain float", "compute on the tensor"
            )
        return float(self.tracer.symbols.number(self.formula, self.tracer.b))

    def apply(self, function: str, numpy_type: type | None = None) -> Float:
        return _result(self.tracer, formula(f"OpaqueUnaryFn_{function}", self.formula), numpy_type)

    def __abs__(self) -> Float:
        return Float(self.tracer, formula("Abs", self.formula), self.numpy_type)

    def _rounded(self, how: str) -> Any:
        tracer = self.tracer
        return tracer.number(reals.rounded(tracer.b, tracer.symbols, formula(how, self.formula)))

    def __floor__(self) -> Any:
        return self._rounded("FloorToInt")

    def __ceil__(self) -> Any:
        return self._rounded("CeilToInt")

    def __trunc__(self) -> Any:
        return self._rounded("TruncToInt")

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return self._rounded("RoundToInt")
        if self.numpy_type:
            return rounded_in_numpy(self, digits)
        return Float(
            self.tracer, formula("RoundDecimal", self.formula, sympy.Integer(operator.index(digits)))
        )

    def as_integer_ratio(self) -> tuple[int, int]:
        return self.plain().as_integer_ratio()

    def is_integer(self) -> Any:
        if self.reads_values:  # it may be infinite, and then has no floor
            return combine("eq", combine("mod", self, 1), 0)
        return combine("eq", self, math.floor(self))

    def at(self, point: Mapping[str, int]) -> float | None:
        """Return its value at these sizes, or None if they do not decide it."""
        sizes = {name: self.tracer.symbols.known[name] for name in self.formula.free_symbols}
        if not names_in(*sizes.values()) <= point.keys():
            return None
        leaves = {name: np.asarray(evaluate(size, point)) for name, size in sizes.items()}
        return float(compute_on_arrays(self.formula, leaves))


class Extreme(Float):
    """The `min` or `max` of some floats. Python's test is put off, since scaling a size by it needs none."""

    def __init__(self, name: str, options: Sequence[Any]) -> None:
        self.name, self.options = name, options
        self.tracer = next(each.tracer for each in options if isinstance(each, Number))

    @property
    def formula(self) -> sympy.Basic:  # type: ignore[override]
        return _formula_of(getattr(builtins, self.name)(self.options))

    def _rounded(self, how: str) -> Any:
        tracer, formulas = self.tracer, list(map(_formula_of, self.options))
        if tracer.b.in_region or not all(map(tracer.symbols.is_fraction, formulas)):
            return super()._rounded(how)
        roundings = [formula(how, each) for each in formulas]
        return tracer.number(reals.rounded_extreme(tracer.b, tracer.symbols, self.name, roundings))
