"""Python that looks at the sizes of `x` by hashing, identity, type, text, NumPy and exceptions."""

from tests.generated import python
from tests.generated.grammar import expanded

# All that these observe is decided by a few tests, however wide the ranges are.
GRAMMAR = {
    "small": ["1", "2", "3", "4"],
    "size": ["len(x)", "x.shape[0]", "x.shape[1]", "x.size(-1)"],
    "key": [
        "<size>",
        "<size>",
        "<size> % 3",
        "<size> // 2",
        "min(<size>, <constant>)",
        "int(x[0].argmax()) % 2",
    ],
    "constant": ["<small>"],
    "hashing": [
        "{<constant>: 2, <constant>: 3}.get(<key>, 1)",
        "collections.defaultdict(int, {<constant>: 2})[<key>]",
        "collections.Counter([<key>, <constant>])[<constant>]",
        "len({<key>, <key>, <constant>})",
        "<key> in set([<constant>, <constant>])",
        "{(<constant>, <small>): 2}.get(x.shape, 1)",
        "{frozenset([<constant>, <small>]): 2}.get(frozenset(x.shape), 1)",
        "{0.5: 2, 1.0: 3}.get(<size> / 4, 1)",
    ],
    "equality": [
        "x.shape == (<constant>, <small>)",
        "tuple(x.shape) < (<constant>, <small>)",
        "[<constant>, <constant>].count(<key>)",
        "sorted([(<key>, 1), (<constant>, 2)])[0][1]",
        "<key> in collections.deque([<constant>, <constant>])",
        "<size> in range(<small>, <constant> + 4, 2)",
    ],
    "identity": ["(<size> > <constant>) is True", "(x.sum() > 0).item() is False", "x.flatten(1) is x"],
    "type": [
        "type(x) is torch.Tensor",
        "type(<size> / 2) == float",
        "isinstance(<key>, int)",
        "{int: 2, bool: 3}[(<size> > <constant>).__class__]",
    ],
    "text": [
        "str(<size>) == '<constant>'",
        "f'n{<key>}' in {'n<constant>': 0, 'n<constant>': 0}",
        "'%dx%d' % tuple(x.shape) in ['<constant>x<small>']",
        "'<constant>' in map(str, x.shape)",
        "len(ValueError(f'{x.shape} and {str(<size>):>9}').args)",
    ],
    "attributes": [
        "getattr(types.SimpleNamespace(at<constant>=2), f'at{<size>}', 1)",
        "hasattr(<size>, 'node')",
        "(<size> % 3).real",
    ],
    "conversion": ["int(<size> * 0.7) % 4", "float(<size> > <constant>)", "[2, 3, 5][<size> % 3]"],
    "numpy": ["np.prod(x.shape) % 5", "int(np.ceil(<size> / 3)) % 3", "np.minimum(<size>, 3)"],
    "observation": [
        *["<hashing>", "<hashing>", "<equality>", "<identity>", "<type>"],
        *["<text>", "<text>", "<attributes>", "<conversion>", "<numpy>"],
    ],
    "step": ["x = x.tanh()", "x = x * 0.5 + 1", "x = x.flip(0)", "x = x - x.mean()", "x = x.softmax(1)"],
    "failing": [
        "x[<constant>]",
        "x.reshape(-1, <small> + 1)",
        "x.topk(<constant>, 0).values",
        "F.pad(x, (<small>, 0), mode='reflect')",
        "F.max_pool1d(x, <small>)",
        "x[x > 1].max()",
        "x * (6 // (<size> - <constant>))",
        "x * {<constant>: 2}[<size>]",
        "x * [1, 2, 3][<size>]",
    ],
    "errors": ["Exception", "(RuntimeError, LookupError, ZeroDivisionError)"],
    "handler": [
        "try:\n    x = x + (<failing>).mean()\nexcept <errors>:\n    <step>",
        "try:\n    x = x + (<failing>).mean()\nexcept:\n    <step>\nelse:\n    <step>",
        "try:\n    x = x + (<failing>).mean()\nexcept ValueError:\n    raise\nexcept <errors>:\n    <step>",
        "with contextlib.suppress(Exception):\n    <step>\n    x = x - (<failing>).mean()",
    ],
    "statement": ["x = x + float(<observation>)", "if <observation>:\n    <step>", "<handler>"],
}
# These take a path for each value, and so need short ranges.
_ON_SHORT_RANGES = {
    **GRAMMAR,
    "step": python.GRAMMAR["step"][:7] + GRAMMAR["step"],
    "real": python.GRAMMAR["real"],
    "axis": python.GRAMMAR["axis"],
    "comparison": ["<size> > <small>"],
    "hashing": [*GRAMMAR["hashing"], "hash(<size>)", "next(iter({<size>, 4}))", "len({<size>, 1} & {2, 3})"],
    "text": [*GRAMMAR["text"], "int(max(str(n * 3) for n in x.shape))", "f'{str(<size>):>2}' == ' <small>'"],
    "conversion": [*GRAMMAR["conversion"], "math.gcd(<size>, 6)", "len(bytes(<size>))", "pow(<size>, 2, 5)"],
    "numpy": [
        *GRAMMAR["numpy"],
        "np.round(<size> / 2)",
        "np.arange(<size>).sum()",
        "torch.arange(4).numpy()[<size> % 4]",
        "memoryview(array.array('i', x.shape))[0]",
    ],
}


def layers(random):
    """Return the lines of each submodule."""
    return [expanded(_ON_SHORT_RANGES, "statement", random) for _ in range(random.randint(1, 4))]
