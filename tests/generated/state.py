"""Python that keeps something from call to call: state, a cache or a log, in every sort of place."""

from tests.generated.grammar import expanded

_PLACES = [
    "self.count",
    "self.slots.count",
    "self.table['count']",
    "self.counter['count']",
    "self.row[0]",
    "type(self).shared",
    "self.bound.args[0][0]",
]
GRAMMAR = {
    "small": ["1", "2", "3", "4"],
    "constant": ["<small>"],
    "size": ["len(x)", "x.shape[1]"],
    "update": [
        "kept + 1",
        "(kept + <size>) % 5",
        "max(kept, <size>)",
        "<size>",
        "kept + (<size> > <constant>)",
        "kept + 1 if x.mean() > 0 else 0",
        "0.5 * kept + x.mean().item()",
    ],
    "use": [
        "x = x + kept",
        "if kept > <constant>:\n    x = x * 2",
        "if kept == <size> + <small>:\n    x = -x",
        "message = f'{kept} so far'",
    ],
    "state": [
        *(f"kept = {place}\n{place} = <update>\n<use>" for place in _PLACES),
        "if self.last is not None:\n    x = x + self.last\nself.last = x.mean()",
        "kept, self.count, self.row[0] = self.count, self.row[0], <size>\n<use>",
        "self.recent.append(x.mean())\nx = x + sum(self.recent)",
        "if <size> == <constant>:\n    self.last = 'seen'\nif self.last:\n    x = x.sin()",
    ],
    "key": ["len(x)", "x.shape", "f'{len(x)}'", "(len(x), x.dtype)"],
    "ramp": ["torch.arange(len(x))[:, None] % 7", "torch.full((len(x), 1), 2.0)"],
    "cache": [
        "key = <key>\nif key not in self.cache:\n    self.cache[key] = <ramp>\nx = x + self.cache[key]",
        "x = x + self.cache.setdefault(<key>, <ramp>)",
        "if self.count != len(x):\n    self.count, self.last = len(x), <ramp>\nx = x + self.last",
        "if self.last is None or len(self.last) < len(x):\n    self.last = <ramp>\n"
        "x = x + self.last[: len(x)]",
    ],
    "log": [
        "self.log.append(x.sum().item())",
        "self.log.append(<size>)\nif len(self.log) > <small>:\n    self.log.pop(0)",
        "self.counter[<size>] += 1",
    ],
    # A later call gives another result for these, which look like caches. They may be refused.
    "stale": [
        "x = x + self.cache.setdefault(<size> % 2, <size>)  # stale",
        "x = x + self.cache.setdefault(<size>, x.mean())  # stale",
        "self.counter[<size>] += 1\nx = x + self.counter[len(x)]  # stale",
    ],
    "statement": ["<state>"] * 5 + ["<cache>"] * 3 + ["<log>", "<stale>"],
}


def layers(random):
    """Return the lines of each submodule."""
    return [expanded(GRAMMAR, "statement", random) for _ in range(random.randint(1, 2))]
