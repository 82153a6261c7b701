"""Finding every path through a model, with as few traces of the whole as its code allows."""

import collections
import contextlib
from collections.abc import Sequence

from hlo_export.capture.calls import Caller
from hlo_export.capture.leaves import Leaf, PathTree
from hlo_export.capture.tracing.guards import LOOP_ADVICE, MOST_PATHS, Exploration, Guard
from hlo_export.capture.tracing.path import Path
from hlo_export.capture.tracing.signals import CannotJoin, NewState, Refusal, Retrace, TooManyPaths
from hlo_export.errors import CaptureError
from lowering.progress import progress

FEW_PATHS = 4  # up to which each is traced through the whole model, which drops the most branches


def explore(caller: Caller, exploration: Exploration) -> list[Leaf]:
    """Return the end of each path. Raises the error of the example's path, if it has one."""
    if not exploration.joins_scopes:
        with contextlib.suppress(TooManyPaths):
            return leaves_up_to(FEW_PATHS, caller, exploration)
    exploration.joins_scopes = True
    while True:
        try:
            return leaves_up_to(MOST_PATHS, caller, exploration)
        except TooManyPaths:
            reason = _too_many(exploration)
        if not exploration.join_statements(exploration.guards):
            break
    if exploration.example_only or all(guard.is_on_values for guard in exploration.guards):
        raise CaptureError(reason)
    exploration.example_only = reason
    exploration.joins_scopes = False
    return explore(caller, exploration)


def leaves_up_to(most: int, caller: Caller, exploration: Exploration) -> list[Leaf]:
    exploration.most_guards = most
    while True:
        exploration.start_again()
        caller.session.patches.add_points(exploration.joined_lines)
        tree = PathTree(exploration, most)
        try:
            for prefix in tree:
                tree.add(traced(caller, exploration, prefix))
        except NewState:
            continue
        except CannotJoin as signal:
            exploration.unjoinable.update(signal.sites)
            continue
        leaves = tree.leaves
        if not any(leaf.has_example and leaf.outcome for leaf in leaves):
            raise leaves[0].error  # type: ignore[misc]
        return leaves


def traced(caller: Caller, exploration: Exploration, prefix: Sequence[Guard]) -> Leaf:
    """Trace the path that starts with `prefix`."""
    while True:
        path = Path(exploration, prefix)
        outcome = failure = None
        try:
            with progress(f"path {len(exploration.paths) + 1}"):
                outcome = caller.trace(path)
        except Retrace:
            continue
        except (Exception, Refusal) as raised:
            failure = raised
        leaf = Leaf.at_end_of(path, outcome, failure)
        is_sure = isinstance(failure, Refusal) or not any(guard.is_on_values for guard in leaf.guards)
        if leaf.error and leaf.has_example and is_sure:
            raise leaf.error
        return leaf


def _too_many(exploration: Exploration) -> str:
    places = collections.Counter(guard.location for guard in exploration.guards)
    lines = [f"the model's tests lead to more than {MOST_PATHS} paths"]
    lines += [line for place, _ in places.most_common(4) for line in place.excerpt()]
    fix = "fix: drop the tests that only skip work, or use torch.where, torch.cond or torch.while_loop"
    if not all(guard.is_on_values for guard in exploration.guards):
        fix += f"; for a loop over a size, {LOOP_ADVICE}"
    return "\n  ".join([*lines, fix])
