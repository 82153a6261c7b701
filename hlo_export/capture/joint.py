"""Finding the exports that reach one model's state, and tracing those again, together.

Each was traced as if nothing else changed the model: it took another's state for constants, and left out
writes that it never read. So their graphs cannot be patched up.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from torch.export import ExportedProgram

from hlo_export.capture.assembly import with_free_state_names
from hlo_export.capture.exported.lowering import ProgramRequest, capture_program
from hlo_export.capture.methods import Request
from hlo_export.capture.pipeline import capture_model
from hlo_export.capture.places import ABSENT, entries
from hlo_export.capture.records import Export, Record, Setting, put
from hlo_export.capture.roots import Root, connected
from hlo_export.capture.stored import identity, overlap
from hlo_export.errors import CaptureError
from hlo_export.interface.signature import SEED
from lowering.ir import Module
from lowering.ir.names import claim

Exports: TypeAlias = Mapping[str, tuple[Request | ProgramRequest, Record]]


def related(records: Sequence[Record]) -> list[list[Record]]:
    """Return the groups of several exports in which calls of one may show in those of another."""
    return connected(records, _interact)


def _interact(first: Record, second: Record) -> bool:
    return first.reaches_changes_of(second) or second.reaches_changes_of(first)


def capture_together(exports: Exports) -> dict[str, Export]:
    """Return the exports with one state, or none if it turns out that they share nothing."""
    records = list(dict.fromkeys(record for _, record in exports.values()))
    with contextlib.ExitStack() as stack:
        for record in reversed(records):
            stack.enter_context(record.rewound())
        for record in reversed(records):
            stack.enter_context(record.with_values(record.used))
        differences = {record: list(record.differences()) for record in records}
        other_values = {id(each.values[name][0]) for each in records for name in each.other_values(each.used)}
        found = _traced(exports, differences)
        found |= _lowered(exports, found.values())
    modules = with_free_state_names([found[name].module for name in exports], held=())
    counts = collections.Counter(name for module in modules for name in module.state)
    if all(count == 1 or name == SEED for name, count in counts.items()):
        return {}
    unsettled = []
    for joint in {export.record for export in found.values()}:
        unsettled += [name for name in joint.used if id(joint.values[name][0]) in other_values]
        for setting in itertools.chain(*differences.values()):
            is_ignored = not setting.can_be_assigned and not _is_changed_by_calls(setting, records)
            if is_ignored or joint.carried.has(setting.holder, setting.key):
                unsettled.append(setting.name)
    if unsettled:
        raise CaptureError(
            f"{' and '.join(map(repr, exports))} share their state, but {min(unsettled)} changed between "
            "their exports\n  fix: export them together with export_methods, or do not change the model"
        )
    return {name: found[name]._replace(module=module) for name, module in zip(exports, modules, strict=True)}


def _traced(
    exports: Exports,
    differences: Mapping[Record, Sequence[Setting]],
) -> dict[str, Export]:
    """Return those that run the model's Python. Each gets the settings that the model had at its export."""
    records = list(differences)
    settings = {
        record: [each for each in differences[record] if _is_a_setting(each, records)] for record in records
    }
    usual = [dataclasses.replace(each, value=_now(each)) for each in itertools.chain(*settings.values())]
    requests, roots, beside = {}, [], []
    for name, (request, record) in exports.items():
        if isinstance(request, Request):
            requests[name] = _with_settings(request, [*usual, *settings[record]])
            roots.append(request.root)
        else:
            beside.append(record)
    return capture_model(requests, roots, beside) if requests else {}


def _lowered(exports: Exports, traced: Collection[Export]) -> dict[str, Export]:
    """Return the ExportedPrograms, with the tensors that any export writes as state."""
    programs = {
        key: (each, record) for key, (each, record) in exports.items() if isinstance(each, ProgramRequest)
    }
    if not programs:
        return {}
    records = [*(export.record for export in traced), *(record for _, record in programs.values())]
    names = _state_names(records, [export.module for export in traced])
    _require_plain_state(records)
    found = {}
    for key, (request, record) in programs.items():
        own = {name: names[identity(x)] for name, (x, _) in record.values.items() if identity(x) in names}
        found[key] = Export(request, *capture_program(request, own))
    return found


def _state_names(records: Sequence[Record], modules: Sequence[Module]) -> dict[Hashable, str]:
    """Return a name for each tensor that is written, by its identity. The `modules` have named some."""
    by_array = {id(array): name for module in modules for name, array in module.state.items()}
    taken = set(by_array.values())
    names: dict[Hashable, str] = {}
    for record in records:
        for name, (x, array) in record.values.items():
            if name in record.written and identity(x) not in names:
                free = functools.partial("{}_{}".format, name)
                names[identity(x)] = by_array.get(id(array)) or claim(name, taken, free)
    return names


def _require_plain_state(records: Sequence[Record]) -> None:
    """A graph can share only a whole tensor, and one that keeps its type."""
    written = [record.values[name][0] for record in records for name in record.written]
    varying = {identity(record.values[name][0]) for record in records for name in record.in_variables}
    for record in records:
        for name in record.used:
            x = record.values[name][0]
            if any(overlap(x, other) and identity(x) != identity(other) for other in written):
                raise CaptureError(f"the model changes a tensor that shares memory with {name}; clone one")
            if identity(x) in varying and isinstance(record.root, ExportedProgram):
                raise CaptureError(
                    f"another signature can replace {name} in ways that an ExportedProgram cannot follow\n"
                    "  fix: export the module itself"
                )


def _is_changed_by_calls(setting: Setting, records: Sequence[Record]) -> bool:
    return any(record.changed.has(setting.holder, setting.key) for record in records)


def _is_a_setting(setting: Setting, records: Sequence[Record]) -> bool:
    """Whether it is the user who changed it between the exports, as by `model.eval()`."""
    return setting.can_be_assigned and not _is_changed_by_calls(setting, records)


def _now(setting: Setting) -> Any:
    return entries(setting.holder).get(setting.key, ABSENT)


def _with_settings(request: Request, settings: Sequence[Setting]) -> Request:
    """The last setting of each place holds."""
    if not settings:
        return request
    last = {(id(each.holder), each.key): each for each in settings}
    return dataclasses.replace(request, root=functools.partial(_call_with, list(last.values()), request.root))


def _call_with(settings: Sequence[Setting], root: Root, /, *args: Any, **kwargs: Any) -> Any:
    before = list(map(_now, settings))
    for each in settings:
        put(each.holder, each.key, each.value)
    try:
        return root(*args, **kwargs)
    finally:
        for each, value in zip(settings, before, strict=True):
            if _now(each) is each.value:
                put(each.holder, each.key, value)
