"""A frame that is sent back to a statement, with its variables as they were, computes the same again."""

import contextlib
import types

from hlo_export.capture.tracing.flow import key_of
from hlo_export.capture.tracing.instrumentation import instrumented
from hlo_export.capture.tracing.rewinding import assign_variables


def busy(n):
    total, last = 0, None
    for i in range(n):
        if i % 3 == 0:
            total += i
        elif i % 3 == 1 and total:
            continue
        with contextlib.suppress(ZeroDivisionError):
            total += 6 // (i % 2)
        try:
            for j in range(i):
                if j == 3:
                    break
                total += [10, 20][j]
        except IndexError:
            total -= 1
        finally:
            last = i
    while total > 40:
        total //= 2
    return total, last, [k * total if k % 2 else -k for k in range(n)]


class Twice:
    """Hooks that run each statement a second time, also if it raises."""

    def __init__(self):
        self.open, self.goal, self.repeats, self.errors = [], None, 0, 0

    def point(self, point, frame, container, iterator):
        while self.open and self.open[-1][0] is frame and self.open[-1][2] == point.index:
            if self.again():
                return True
        flow = point.flow
        if point.index in flow.statements and container is None and flow.meeting_points(point.index):
            live = {name: x for name, x in frame.f_locals.items() if name in flow.live_at(point.index)}
            if len(self.open) < 3:
                self.open.append([frame, point, flow.meeting_points(point.index)[0], live])
        return False

    def again(self):
        frame, start, _, variables = self.open[-1]
        if variables is None:
            self.open.pop()
            return False
        assign_variables(frame, variables)
        self.open[-1][3], self.goal = None, start
        self.repeats += 1
        return True

    def escape(self, handler, depth, frame, error):
        while self.open and (start := self.open[-1][1]).depth == depth:
            if handler not in start.flow.handlers_around(start.index):
                break
            self.errors += 1
            if self.again():
                return True
        return False

    def target(self, point, is_behind_hook, frame):
        return is_behind_hook and point == self.goal


def test_each_statement_can_run_twice():
    twice = Twice()
    hooks = {
        "call": lambda callee: [callee],
        "point": twice.point,
        "escape": twice.escape,
        "target": twice.target,
    }
    copy = types.FunctionType(instrumented(busy.__code__, hooks, {key_of(busy.__code__)}), globals())
    for n in [*range(9)] * 4:  # Python specialises hot code
        assert copy(n) == busy(n) and not twice.open
    assert twice.repeats > 1000 and twice.errors > 10
