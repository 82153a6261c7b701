"""Lowering each op as the model calls it."""

import contextlib
import dataclasses
import itertools
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import sympy
import torch

from hlo_export.capture.internals import forbid_raw_memory
from hlo_export.capture.session import Session
from hlo_export.capture.tracing import loans, op_calls
from hlo_export.capture.tracing.call_log import SEVERAL, Call, Repeat
from hlo_export.capture.tracing.frames import model_stack, users_line
from hlo_export.capture.tracing.history import History, Step
from hlo_export.capture.tracing.instrumentation import is_instrumented
from hlo_export.capture.tracing.internals import is_transforming
from hlo_export.capture.tracing.modes import Functions, Ops, TraceRecorder
from hlo_export.capture.tracing.numbers import Bool, Flag, Float, Int, Number
from hlo_export.capture.tracing.overlaps import require_no_overlap
from hlo_export.capture.tracing.path import Path, copy_fields
from hlo_export.capture.tracing.randomness import Generators
from hlo_export.capture.tracing.recording import Recording
from hlo_export.capture.tracing.scalar_tensors import number_in
from hlo_export.capture.tracing.seeded import drawn_now
from hlo_export.capture.tracing.signals import CannotJoin, Refusal, Retrace, Signal, running
from hlo_export.capture.tracing.sparse import Sparse
from hlo_export.capture.tracing.tensors import Content, Traced
from hlo_export.capture.tracing.text import Texts
from hlo_export.capture.tracing.watcher import paused
from hlo_export.errors import LoweringError, Unsupported
from lowering.aten import schemas
from lowering.aten.dispatch import ITEMS, Dispatcher
from lowering.aten.fx.locations import GENERATED, is_users
from lowering.aten.internals import SYMBOLIC_NUMBERS, OpOverload, expression_of, outside_modes
from lowering.aten.refs import Ref, leaves_of, map_leaves, read_all
from lowering.aten.registry import aten
from lowering.aten.rules.indexing.items import item
from lowering.aten.user_ops.marks import has_open_marks
from lowering.ir import Obstacle, RuntimeScalar, Tensor, obstacle_from
from shape_inference import Condition, Shape, eq, negate

_CPU = torch.device("cpu")
_VIEW_OR_COPY = frozenset({"reshape", "reshape_as", "flatten", "contiguous", "to"})  # by the layout
# These may return their operand itself, although their schemas do not say so.
_PASS_ON = {"type_as", "conj_physical", "flatten", "positive", "real", *schemas.DROPOUTS}
_PASS_ON |= {"atleast_1d", "atleast_2d", "atleast_3d"}


@dataclasses.dataclass
class Memory:
    """What a trace knows of its tensors. A field here is undone by `Tracer.restore`."""

    shapes: dict[Shape, torch.Size] = dataclasses.field(default_factory=dict)
    faults: dict[Obstacle, Exception] = dataclasses.field(default_factory=dict)  # ops that cannot be lowered
    used_faults: set[Obstacle] = dataclasses.field(default_factory=set)  # those whose results matter
    # Memory that is shared on some path through a scope, with that scope's site.
    maybe_shared: dict[Ref, Hashable] = dataclasses.field(default_factory=dict)
    # The stand-in for each real tensor, by its id, and the memory of those that the model holds, by name.
    stand_ins: dict[int, tuple[torch.Tensor, Traced]] = dataclasses.field(default_factory=dict)
    held: dict[str, Ref] = dataclasses.field(default_factory=dict)
    loans: dict[Ref, Any] = dataclasses.field(default_factory=dict)  # see `loans.py`
    memoised: dict[Any, Any] = dataclasses.field(default_factory=dict)  # see `memoised.py` for both
    kept: list[Any] = dataclasses.field(default_factory=list)
    variables: list[Ref] = dataclasses.field(default_factory=list)  # see `variables.py`
    strays: list[Ref] = dataclasses.field(default_factory=list)  # of real tensors that it does not hold


class Tracer:
    """`stored` gives the stand-in for a real tensor, and `call_module` runs a submodule."""

    stored: Callable[[torch.Tensor], Traced]
    call_module: Callable[..., Any] | None = None

    def __init__(self, b: Path, session: Session) -> None:
        self.b = b
        self.exploration = b.exploration
        self.session = session
        self.patches = session.patches
        self.dispatcher = Dispatcher(b, session.rules)
        self.symbols = self.dispatcher.numbers.symbols
        self.history = History(b, session.fakes)
        self.recorder = TraceRecorder(self, session.snapshot.tensors.values())
        self.generators = Generators(session.snapshot.generators)
        self.texts = Texts(on_token=lambda: setattr(self, "has_deferred", True))
        self.memory = Memory()
        self.recording = Recording(self)
        self.has_deferred = False  # see `deferred.py`
        self.has_symbolic_keys = False  # in any container, without which a plain key needs no search
        self.signal: Signal | None = None  # the one that is on its way out
        self.has_rows = False  # see `rows.py`
        self.oldest_change = (
            0  # when the oldest tensor was made that has changed in a way that `restore` misses
        )
        self.running_scopes: list[Any] = []  # see `statements.py` for these three
        self.target: Any = None
        self.consumers: dict[types.FrameType, list[Any]] = {}
        self.tick = itertools.count(1).__next__
        self._unsettled: weakref.WeakKeyDictionary[Ref, tuple[Step, int]] = weakref.WeakKeyDictionary()

    def checkpoint(self) -> Any:
        """Return what `restore` needs to take back all that is traced from now on."""
        return self.b.checkpoint(), copy_fields(self.memory)

    def restore(self, checkpoint: Any) -> None:
        path, memory = checkpoint
        self.b.restore(path)
        self.memory = copy_fields(memory)
        self.signal = None
        self.symbols.forget()

    def can_join(self, site: Hashable = None) -> bool:
        """Whether a scope can start here. A join has no gradient, and a composite's body is one path."""
        if site in self.exploration.unjoinable or self.b.in_region or is_transforming():
            return False
        if torch.is_grad_enabled() or self.session.autograd.is_used:
            return False
        return not (self.b.open_modules or has_open_marks(self.b))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer, running.tracer = running.tracer, self
        try:
            with Ops(self), self.showing_functions():
                yield
        finally:
            running.tracer = outer

    @contextlib.contextmanager
    def showing_functions(self) -> Iterator[None]:
        """Get ready for the model's code, also where PyTorch calls that from inside one of its functions."""
        with Functions(self), self.session.watcher.watching():
            yield

    def run_model_code(self, function: Callable[[], Any]) -> Any:
        """Return `function()`, unless that swallowed one of our signals on the way."""
        try:
            result = function()
        except Exception:
            if self.signal is None:
                raise
        if self.signal is not None:
            raise self.signal
        return result

    def log(self, name: str, arguments: Any, result: Any) -> None:
        """Write down a call, to be compared with an eager run's."""
        if (call := self.recorder.call(name, self.recorder.all_described(arguments), result)) is not None:
            self.b.progress.log.append(call)

    def log_any(self, *names: str) -> None:
        """Let an eager run call these functions here any number of times, with any arguments."""
        stack = [frame.f_code for frame in model_stack()]
        self.b.progress.log.append(Repeat([Call(" or ".join(names), [SEVERAL], (), users_line(), stack)]))

    def want_hooks(self, frame: types.FrameType) -> None:
        """PyTorch's own code gets hooks only once it is seen to turn a stand-in into a plain number."""
        file = frame.f_code.co_filename
        if not is_users(file) and file != GENERATED and not is_instrumented(frame.f_code):
            self.session.watcher.note(frame)
            # A comprehension or a lambda is a new function each time, which gets its hooks from its maker.
            for outer in model_stack():
                if any(each is frame.f_code for each in outer.f_code.co_consts):
                    self.session.watcher.note(frame := outer)
            raise Retrace

    def outside(self, function: Callable[[], Any]) -> Any:
        with outside_modes():
            return function()

    # Numbers

    def number(self, value: Any) -> Any:
        """A size or a run-time scalar, for the model."""
        if isinstance(value, sympy.Expr):
            value = self.b.sizes.simplify(value)
            return value if isinstance(value, int) else Int(self, value)
        if not isinstance(value, RuntimeScalar):
            return value
        number = self.dispatcher.numbers.wrap(value)
        if value.kind is bool:
            self.has_deferred = True
            return Flag(self, number.node)
        return Float(self, expression_of(number)) if value.kind is float else number

    def truth(self, condition: Condition) -> Any:
        for outcome, claim in ((True, condition), (False, negate(condition))):
            if self.b.sizes.is_evident(claim):
                return outcome
        return Bool(self, condition)

    def adopted_number(self, number: Any) -> Any:
        """One of ours, for a symbolic number that PyTorch made."""
        if isinstance(number, Number):
            return number
        if isinstance(number, torch.SymFloat):
            return Float(self, expression_of(number))
        return self.number(self.dispatcher.numbers.unwrap(number))

    def lowered(self, value: Any) -> Any:
        """What a rule takes for a number, or a `Ref` for a tensor."""
        if isinstance(value, torch.Tensor):
            return self.traced(value).content.ref
        if isinstance(value, Int):
            return value.size
        return self.dispatcher.numbers.unwrap(value) if isinstance(value, SYMBOLIC_NUMBERS) else value

    # Tensors

    def traced(self, x: torch.Tensor) -> Traced:
        if not (isinstance(x, Traced) and x.content.tracer is self):
            if type(x) is Sparse:
                raise self.b.refusal("a sparse tensor is returned or kept", "call to_dense() on it")
            x = self.stored(x)
        if self.memory.loans:
            loans.take_writes(self, x.content.ref)
        return x

    def wrap(self, ref: Ref, step: Step | None = None, device: torch.device = _CPU, **content: Any) -> Traced:
        value = ref.read()
        with outside_modes():
            x = self.dispatcher.numbers.empty_like(value, Traced, device)
        forbid_raw_memory(x)
        content = {"graph": self.b.graph, "created_at": self.tick(), **content}
        x.content = Content(self, ref, step or Step(value.dtype, value.shape), **content)
        return x

    def rebind(self, x: Traced, content: Content) -> None:
        """Make `x` another tensor, as `x.data = ...` and the ops that change a shape in place do."""
        self.oldest_change = min(self.oldest_change, x.content.created_at)
        with outside_modes():
            x.data = self.wrap(content.ref, device=x.device)
        x.content = content

    def shape_of(self, x: Traced) -> torch.Size:
        shape = x.content.step.shape
        if x.content.faults and self.b.sizes.dims:
            self.memory.used_faults |= x.content.faults
        if shape not in self.memory.shapes:
            with paused():
                self.memory.shapes[shape] = torch.Size(map(self.number, shape))
        return self.memory.shapes[shape]

    def read(self, x: torch.Tensor) -> Tensor:
        """The value of a tensor that the result depends on."""
        content = self.traced(x).content
        if content.faults:
            self.memory.used_faults |= content.faults
            raise Refusal(self.failure())
        return content.ref.read()

    def failure(self) -> LoweringError:
        used = [each for each in self.memory.faults if each in self.memory.used_faults] or list(
            self.memory.faults
        )
        error = LoweringError(used)
        crashes = (cause for cause in map(self.memory.faults.get, used) if not isinstance(cause, Unsupported))
        error.__cause__ = next(crashes, None)
        return error

    def known_value(self, x: torch.Tensor) -> torch.Tensor | None:
        return self.history.value_of(self.read(x))

    def item(self, x: torch.Tensor) -> Any:
        if (number := number_in(self, x)) is not None:
            return number
        with paused():
            if (known := self.known_value(x)) is not None:
                return self.outside(known.item)
            self.b.location = users_line(str(aten.item.default))
            return self.number(item(self.b, self._single(x)))

    def truth_of(self, x: torch.Tensor) -> bool:
        if (number := number_in(self, x)) is not None:
            return bool(number)
        with paused():
            if (known := self.known_value(x)) is not None:
                return self.outside(known.__bool__)
            self.b.location = users_line(str(aten.is_nonzero.default))
            return self.b.branch(self.b.convert(self._single(x), torch.bool))

    def _single(self, x: torch.Tensor) -> Tensor:
        value = self.read(x)
        self.b.require_in_python(eq(value.numel, 1), RuntimeError("only a tensor of one element is a number"))
        return self.b.reshape(value, [])

    # Ops

    def apply(self, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        self.b.end_probe()
        with outside_modes():
            if op in ITEMS:
                return self.item(*args)
            if op is aten.is_nonzero.default:
                return self.truth_of(*args)
            return self._apply(op, schemas.by_name(op, args, kwargs))

    def _apply(self, op: OpOverload, given: dict[str, Any]) -> Any:
        self.b.location = users_line(str(op))
        source = given.get("self")
        given = map_leaves(lambda x: self.traced(x) if isinstance(x, torch.Tensor) else x, given)
        tensors = [x for x in leaves_of(given) if isinstance(x, Traced)]
        targets = leaves_of([given.get(name) for name in schemas.written_arguments(op)])
        targets = [x for x in targets if isinstance(x, Traced)]
        if not schemas.changes_only_shape(op):
            for target in targets:
                self._before_write(target)
                require_no_overlap(self, op, target, tensors)
        arguments = map_leaves(self.lowered, given)
        values, draws = read_all(arguments), self.b.draws
        faults = frozenset().union(*(x.content.faults for x in tensors))
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        is_seeded = is_random and self.generators.is_seeded(torch.default_generator)
        before = self.b.checkpoint() if is_seeded else None
        try:
            with self.generators.drawing(self.b) if is_random and not is_seeded else contextlib.nullcontext():
                results = (
                    op_calls.unlowered(self, op, values)
                    if faults
                    else op_calls.lowered(self, op, given, arguments, values)
                )
        except op_calls.Fault as fault:
            obstacle = obstacle_from(fault.error, self.b.location)
            self.memory.faults[obstacle], faults = fault.error, faults | {obstacle}
            results = op_calls.placeholders(self, op, values)
        if before is not None and self.b.draws != draws:
            self.b.restore(before)
            results = drawn_now(self, op, arguments, values)
        elif not faults and self.b.draws == draws:
            self.history.note(op, values, leaves_of(read_all(results)))
        if targets:
            for target in targets if self.memory.loans else ():
                loans.pass_on_write(self, target.content.ref)
            return self._written(op, given, targets, results, faults)
        wrapped = self._wrapped(op, given, tensors, results, faults)
        if (
            op is aten.lift_fresh.default
            and type(source) is torch.Tensor
            and not source.untyped_storage().resizable()
        ):
            loans.lend(self, wrapped.content.ref, source)  # it is from `from_numpy`
        return wrapped

    def _step(self, op: OpOverload, given: dict[str, Any], value: Tensor, position: int) -> Step:
        arguments = map_leaves(lambda x: x.content.step if isinstance(x, Traced) else self.lowered(x), given)
        return Step(value.dtype, value.shape, op, arguments, position)

    def _wrapped(
        self,
        op: OpOverload,
        given: dict[str, Any],
        tensors: list[Traced],
        results: Any,
        faults: frozenset[Obstacle],
    ) -> Any:
        name = op.overloadpacket.__name__
        may_pass_on = name in _PASS_ON and isinstance(results, Ref) and not faults
        if may_pass_on and results.read() is tensors[0].content.ref.read():
            return tensors[0]
        devices = [given.get("device"), *(x.device for x in tensors if x.device != _CPU)]
        device, positions = next(filter(None, devices), _CPU), iter(range(len(leaves_of(results))))

        def wrapped(result: Any) -> Any:
            position = next(positions)
            if not isinstance(result, Ref):
                self.memory.used_faults |= faults  # a number cannot carry them
                if isinstance(result, RuntimeScalar) and result.kind is bool and op.namespace == "aten":
                    return self.b.branch(self.b.tensor(result, torch.bool))  # `torch.equal` gives a bool
                return self.number(result)
            step = self._step(op, given, result.read(), position)
            if result.parent and (name == "lift_fresh" or given.get("copy")):
                result.detach()
            elif result.parent and name in _VIEW_OR_COPY:
                is_plain = given.get("memory_format") in (None, torch.contiguous_format)
                keeps_layout = name == "to" and "memory_format" not in given
                if not (keeps_layout or (is_plain and step.sources[0].is_dense)):
                    self._unsettled[result] = step, self.tick()
                elif name in ("to", "contiguous") and device == tensors[0].device and not faults:
                    return tensors[0]
            owner = next((x for x in tensors if x.content.ref.root is result.root), None)
            memory = (
                {}
                if owner is None
                else {"graph": owner.content.graph, "created_at": owner.content.created_at}
            )
            return self.wrap(result, step, device, faults=faults, **memory)

        return map_leaves(wrapped, results)

    def read_sharing(self, x: Traced) -> None:
        """The model is about to see whether `x` is another tensor too, which a joined path cannot tell."""
        if (site := self.memory.maybe_shared.get(x.content.ref.root)) is not None:
            raise CannotJoin(site)

    def _before_write(self, target: Traced) -> None:
        """Only a write shows whether a `reshape` was a view, so only now is that settled."""
        self.read_sharing(target)
        self.settle_views(target)
        root = target.content.ref.root
        for other in sorted(self._unsettled, key=lambda ref: self._unsettled[ref][1]):
            if other.root is root:
                self._settle(other)
        if target.content.graph is not self.b.graph:
            raise self.b.refusal("a loop or branch changes an outer tensor in place", "return the new value")

    def settle_views(self, x: Traced) -> None:
        """Make sure that the root of its `Ref` is the memory that it really shares."""
        ref: Ref | None = x.content.ref
        while ref is not None:
            self._settle(ref)
            ref = ref.parent

    def is_view(self, x: Traced) -> bool:
        self._settle(x.content.ref)
        return x.content.ref.parent is not None

    def _settle(self, ref: Ref) -> None:
        if ref in self._unsettled:
            step, made_at = self._unsettled.pop(ref)
            self.oldest_change = min(self.oldest_change, made_at)
            if not self.history.is_view(step):
                ref.detach()

    def _written(
        self,
        op: OpOverload,
        given: dict[str, Any],
        targets: list[Traced],
        results: Any,
        faults: frozenset[Obstacle],
    ) -> Any:
        self.memory.used_faults |= faults.difference(*(x.content.faults for x in targets))
        for target in targets:
            ref = results if schemas.changes_only_shape(op) and not faults else target.content.ref
            if ref is not target.content.ref or ref.read().shape != target.content.step.shape:
                functional = schemas.functional_variant(op) if ref is not target.content.ref else None
                value = ref.read()
                step = Step(value.dtype, value.shape)
                step = self._step(functional, given, value, 0) if functional else step
                self.rebind(target, dataclasses.replace(target.content, ref=ref, step=step))
        written = iter(targets)
        if not schemas.returns_written(op):
            return self._wrapped(op, given, targets, results, faults) if schemas.returns(op) else None
        return map_leaves(lambda _: next(written), results)
