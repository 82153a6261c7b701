"""Hooks and other things that cross the end of a submodule, where its paths are joined."""

from tests.generated.grammar import expanded

_GRAMMAR = {
    "small": ["1", "2", "3", "4"],
    "size": ["len(x)", "x.shape[1]"],
    "step": ["x = x.tanh()", "x = x * 0.5 + 1", "x = x.flip(0)"],
    "hook": [
        "lambda layer, given, result: taps.append(result)",
        "functools.partial(lambda kept, layer, given, result: kept.append(given[0]), taps)",
        "lambda layer, given, result: result * {<small>: 2}.get(len(result), 1)",
        "lambda layer, given, result: taps.append(len(result) > <small>)",
    ],
    "hooked": [
        "self.gate.register_forward_hook(<hook>)",
        "torch.nn.modules.module.register_module_forward_hook(<hook>)",
        "self.gate.register_forward_pre_hook(lambda layer, given: taps.append(given[0]))",
    ],
    "inner": [
        "lambda x: x if <size> > <small> else x * 3",
        "lambda x: x.neg_() if <size> % 2 else x.cos()",
        "lambda x: x + next(items) if <size> > <small> else x",
        "lambda x: x * items.__length_hint__() if <size> != <small> else x + next(items)",
        "lambda x: setattr(self.slots, 'count', <size> if <size> > <small> else 7) or x",
        "lambda x: x + x[<small> % len(x)] if <size> == <small> else x",
    ],
    "statement": [
        "if <size> > <small>:\n    <step>",
        "if <size> % 2:\n    <step>\nelse:\n    <step>",
        "taps, step = [], lambda x: x.sin() if <size> > <small> else x\n"
        "with <hooked>:\n    x = self.gate(self.gate(x, step) + 1, step)\nx = x + sum(taps)",
        "items, self.slots.count, x = iter([1, 2, 3]), 0, x.clone()\ny = self.gate(x, <inner>)\n"
        "x = x + y + (y is x) + next(items) + self.slots.count",
        "try:\n    x = self.gate(x, lambda x: x + x[<small>] if <size> % 2 else x * 2)\n"
        "except IndexError:\n    <step>",
    ],
}
_GATES = ["len(x) > 2", "len(x) % 2", "x.shape[1] > 3"]


def layers(random):
    """Return the lines of each submodule. The first three have eight paths between them."""
    gates = [[f"if {test}:", "    x = x * 1.5"] for test in _GATES]
    return gates + [expanded(_GRAMMAR, "statement", random) for _ in range(random.randint(1, 3))]
