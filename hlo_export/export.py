"""The entry points."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.export import ExportedProgram

from hlo_export import verification
from hlo_export.artifacts.methods import Methods
from hlo_export.artifacts.program import Program, check_dynamism
from hlo_export.capture.declarations import declare
from hlo_export.capture.exported.lowering import ProgramRequest, capture_program
from hlo_export.capture.methods import Request, naming_method
from hlo_export.capture.pipeline import capture_model
from hlo_export.capture.records import Export
from hlo_export.capture.roots import method_name, method_of
from hlo_export.errors import CaptureError
from hlo_export.interface.coverage import warn_caller
from hlo_export.linking import programs_of
from lowering.aten.dispatch import RulesAndUserOps
from lowering.ir.stages import stage


def export_to_stablehlo(
    model: Callable[..., Any] | ExportedProgram,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    dynamism: str = "polymorphic",
    rules: Mapping[Any, Callable[..., Any]] | None = None,
    composites: Mapping[Any, Any] | None = None,
    custom_calls: Mapping[Any, Any] | Iterable[Any] | None = None,
    verify: bool = False,
    trust_small_sizes: bool = False,
) -> Program:
    """Export a PyTorch model to a StableHLO program that serves every size that `dynamic_shapes` allows.

    The model runs a few times during the export, and is left as it was. See docs/dynamic-shapes.md.

    Args:
        model: a module, a method or a function. Or an `ExportedProgram`, which brings its inputs and shapes.
        args: example inputs, by position. They may be left out if `dynamic_shapes` spells out every axis.
        kwargs: example inputs, by name.
        dynamic_shapes: the axes that may vary, as for `torch.export.export`. For example,
            `{"x": {0: Dim("batch", min=1, max=8)}}`. By default, every size is fixed.
        dynamism: how the program handles sizes. "polymorphic" is compiled for each size that it meets.
            "bounded" and "padded" are compiled once, for the largest. See docs/forms.md.
        rules: by op, a function that computes it with other ops. It serves this export only.
        composites: by op or module class, the name of a `stablehlo.composite` that keeps each call whole.
            Or a pair of that name and its attributes. See docs/composites.md.
        custom_calls: the same for `stablehlo.custom_call`. With a list of ops or namespaces in place of a
            dict, the ops keep their own names.
        verify: compare the program with PyTorch at sizes across the ranges, as `verify` does.
        trust_small_sizes: let an `ExportedProgram` serve axes of size 0 and 1, at which it was never traced.

    Returns:
        A `Program`, which you can call, save or convert.

    Warns:
        SizeLimitWarning: some of the declared sizes are not served.

    Raises:
        CaptureError: the model cannot be traced for the declared sizes.
        LoweringError: some ops cannot be converted. It lists them all.
        VerificationError: `verify` found a mismatch.
    """
    check_dynamism(dynamism)
    rules = RulesAndUserOps(rules, composites, custom_calls)
    if isinstance(model, ExportedProgram):
        if rules.user_ops.classes:
            raise CaptureError(
                "an ExportedProgram has no modules left to pick by class; pass the module itself"
            )
        if dynamic_shapes is not None:
            raise CaptureError("an ExportedProgram has its shapes already; leave out dynamic_shapes")
        example = model.example_inputs if not args and not kwargs else (args or (), kwargs or {})
        as_graph = ProgramRequest(model, rules, trust_small_sizes, example)
        with stage("export"):
            exports = {"": Export(as_graph, *capture_program(as_graph))}
    elif callable(model) and not isinstance(model, type):
        request = Request(model, declare(model, args, kwargs, dynamic_shapes), rules, method_name(model))
        with stage("export"):
            exports = capture_model({"": request})
    else:
        raise CaptureError(
            f"the model must be an nn.Module, a function or an ExportedProgram, not {type(model).__name__}"
        )
    _warn_of_unused(rules, exports.values())
    program = programs_of(exports, {"": dynamism}, are_methods=False)[""]
    if verify:
        verification.verify(program)
    return program


def export_methods(
    model: Any,
    methods: Mapping[str, Any],
    *,
    kwargs: Mapping[str, Mapping[str, Any]] | None = None,
    dynamic_shapes: Mapping[str, Any] | None = None,
    dynamism: str = "polymorphic",
    rules: Mapping[Any, Callable[..., Any]] | None = None,
    composites: Mapping[Any, Any] | None = None,
    custom_calls: Mapping[Any, Any] | Iterable[Any] | None = None,
    verify: bool = False,
) -> Methods:
    """Export several methods of a model, which may then be called in any order, and share their state.

    It warns and raises as `export_to_stablehlo` does. See docs/methods.md.

    Args:
        model: a module, or any other object.
        methods: the example inputs of each method, by its name: a tuple, or a dict of keyword arguments.
            "forward" calls the module itself, with its hooks. "encoder.step" is a method of a submodule.
        kwargs: more example inputs by name, for each method that has them.
        dynamic_shapes: the axes that may vary, for each method that has any.
        dynamism, rules, composites, custom_calls: as for `export_to_stablehlo`, for all the methods.
        verify: compare each method with PyTorch across its ranges, and then all of them in mixed orders.

    Returns:
        `Methods`, a dict of programs that saves as one bundle and converts to one file.
    """
    check_dynamism(dynamism)
    if not isinstance(methods, Mapping) or not methods:
        raise CaptureError('methods must give example arguments by name, as in {"step": (x,), "reset": ()}')
    for option, given in (("kwargs", kwargs), ("dynamic_shapes", dynamic_shapes)):
        if given is not None and not (isinstance(given, Mapping) and given.keys() <= methods.keys()):
            raise CaptureError(f"{option} must be a dict with some of the keys {list(methods)}")
    rules = RulesAndUserOps(rules, composites, custom_calls)
    requests = {}
    for name, args in methods.items():
        root, named = method_of(model, name), dict((kwargs or {}).get(name) or {})
        if isinstance(args, Mapping):
            named = {**args, **named}
            args = ()
        with naming_method(name):
            declared = declare(root, args, named, (dynamic_shapes or {}).get(name))
        requests[name] = Request(root, declared, rules, name)
    with stage("export"):
        exports = capture_model(requests, named_from=[model])
    programs = Methods(programs_of(exports, dict.fromkeys(requests, dynamism), are_methods=True))
    _warn_of_unused(rules, exports.values())
    if verify:
        verification.verify(programs)
    return programs


def _warn_of_unused(rules: RulesAndUserOps, exports: Iterable[Export]) -> None:
    missing = [set(rules.user_ops.missing_from(each.module.main)) for each in exports]
    for name in sorted(set.intersection(*missing)):
        warn_caller(UserWarning(f"nothing became {name!r}: no result comes from a call of that op or class"))
