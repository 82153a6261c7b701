"""Loops over a size, and tests in a row, whose statements share, write and collect tensors."""

from tests.generated.grammar import expanded

_GRAMMAR = {
    "small": ["1", "2", "3"],
    "name": ["a", "b"],
    "value": [
        "<name>",
        "<name>",
        "row",
        "x[:, t]",
        "out[:, t]",
        "kept[-1]",
        "<name>.tanh()",
        "(<name> + row)",
    ],
    "number": ["t", "count", "scale", "len(kept)", "0.5"],
    "test": [
        "t == 0",
        "t % 2",
        "t < x.shape[1] - 1",
        "count > <small>",
        "row.sum() > 0",
        "len(x) > <small>",
        "<name> is <name>",
    ],
    "step": [
        "<name> = <value>",
        "<name> = <value> * 0.5 + <value>",
        "<name> = <name>.sin() + <number>",
        "<name> += <value> * 0.25",
        "a, b = b, a",
        "out[:, t] = <value> + 1",
        "out[:, t:] *= 0.5",
        "kept.append(<value>)",
        "kept.append(<value> * 2)",
        "kept = [<value> - 1, *kept]",
        "count += <small>",
        "count = count + t",
        "count += int((row > 0).sum())",
        "scale *= 0.75",
        "self.table['last'] = <value>",
        "<name> = <name> + x[:, : t + 1].mean(1)",
        "<name> = <name> + row[row > 0].sum()",
        "row.mul_(0.5)",
    ],
    "statement": [
        *["<step>"] * 6,
        "if <test>:\n    <step>",
        "if <test>:\n    <step>\nelse:\n    <step>",
        "if <test>:\n    continue",
        "for other in range(t):\n    <name> = <name> * 0.5 + x[:, other]",
    ],
    "header": [
        "for t, row in enumerate(x.t()):",
        "for t, row in enumerate(x.unbind(1)):",
        "for t in range(x.shape[1]):\n    row = x[:, t]",
        "for t in reversed(range(1, x.shape[1])):\n    row = x[:, t - 1] * 2",
        "for t, row in zip(range(0, x.shape[1], 2), (x + 1).t()):",
    ],
    "gate": ["len(x) % 2", "len(x) > 2", "x.shape[1] % 2", "x.shape[1] > 3", "x[0, 0] > 0", "x.sum() > 0"],
    "after": ["pass", "pass", "pass", "<name>.neg_()", "x.add_(1)", "kept[-1].mul_(2)", "kept.reverse()"],
}
_START = [
    "x = x * 1",
    "a, b, out, kept = x[:, 0] * 2, torch.ones(len(x)), torch.zeros_like(x), [x[:, 0].cos()]",
    "t, row, count, scale, self.table['last'] = 0, x[:, 0], 0, 1.0, b",
]
_END = [
    "y = a + 2 * b + torch.stack(kept).cumsum(0).mean(0) + self.table['last'] + count * 0.125 + scale",
    "x = x + out + y[:, None]",
]


def _indented(lines):
    return [f"    {line}" for line in lines]


def layers(random):
    """Return the lines of the one submodule."""
    body = []
    if random.random() < 0.7:
        body += expanded(_GRAMMAR, "header", random)
        for _ in range(random.randint(1, 4)):
            body += _indented(expanded(_GRAMMAR, "statement", random))
    else:
        for gate in random.sample(_GRAMMAR["gate"], 5):
            body += [f"if {gate}:", *_indented(expanded(_GRAMMAR, "step", random))]
    return [[*_START, *body, *expanded(_GRAMMAR, "after", random), *_END]]
