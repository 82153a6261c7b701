"""Finding the exports that reach one model's state, and tracing those again, together.

Each was traced as if nothing else changed the model: it took another's state for constants, and left out
writes that it never read. So their graphs cannot be patched up.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from hlo_export.capture.methods import Request
from hlo_export.capture.pipeline import Captured, capture_model
from hlo_export.capture.places import ABSENT, entries
from hlo_export.capture.records import Record, Setting, put
from hlo_export.capture.roots import Root
from hlo_export.errors import CaptureError
from hlo_export.interface.signature import SEED


def related(records: Sequence[Record]) -> list[list[Record]]:
    """Return the groups of several exports in which calls of one may show in those of another."""
    groups: list[list[Record]] = []
    for record in records:
        touched = [group for group in groups if any(_interact(record, other) for other in group)]
        groups = [group for group in groups if group not in touched]
        groups.append([*(other for group in touched for other in group), record])
    return [group for group in groups if len(group) > 1]


def _interact(first: Record, second: Record) -> bool:
    return first.reaches_changes_of(second) or second.reaches_changes_of(first)


def capture_together(exports: Mapping[str, tuple[Request, Record]]) -> Captured | None:
    """Return the exports with one state, or None if it turns out that they share none."""
    records = list(dict.fromkeys(record for _, record in exports.values()))
    with contextlib.ExitStack() as stack:
        for record in reversed(records):
            stack.enter_context(record.rewound())
        for record in reversed(records):
            stack.enter_context(record.with_values(record.used))
        differences = {record: list(record.differences()) for record in records}
        other_values = [
            record.values[name][0] for record in records for name in record.other_values(record.used)
        ]
        settings = {
            record: [each for each in found if _is_a_setting(each, records)]
            for record, found in differences.items()
        }
        usual = [dataclasses.replace(each, value=_now(each)) for found in settings.values() for each in found]
        requests = {
            name: _with_settings(request, [*usual, *settings[record]])
            for name, (request, record) in exports.items()
        }
        captured = capture_model(requests, [request.root for request, _ in exports.values()])
    counts = collections.Counter(name for module in captured.modules.values() for name in module.state)
    if all(count == 1 or name == SEED for name, count in counts.items()):
        return None
    joint = captured.record
    unsettled = [name for name in joint.used if any(joint.values[name][0] is x for x in other_values)]
    for setting in (each for found in differences.values() for each in found):
        is_ignored = not setting.can_be_assigned and not _is_changed_by_calls(setting, records)
        if is_ignored or joint.carried.has(setting.holder, setting.key):
            unsettled.append(setting.name)
    if unsettled:
        raise CaptureError(
            f"{' and '.join(map(repr, exports))} share their state, but {min(unsettled)} changed between "
            "their exports\n  fix: export them together with export_methods, or do not change the model"
        )
    return captured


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
