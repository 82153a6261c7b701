"""Python that tests, counts and computes with the sizes of `x`, whose shape is (n, m)."""

from tests.generated.grammar import expanded

GRAMMAR = {
    "small": ["1", "2", "3", "4"],
    "divisor": ["2", "3", "4"],
    "axis": ["0", "1"],
    "real": ["0.3", "0.5", "0.7", "1.5", "-0.25"],
    "size": ["len(x)", "x.shape[0]", "x.shape[1]", "x.size(-1)", "x.numel()", "x[:, -<divisor>:].shape[1]"],
    "int": [
        "<size>",
        "<size>",
        "<size> // <divisor>",
        "<size> % <divisor>",
        "min(<size>, <divisor>)",
        "max(<size> - <small>, 1)",
        "int(<size> * 0.7)",
        "round(<size> / <divisor>)",
        "math.ceil(<size> / <divisor>)",
        "int(math.sqrt(<size>))",
    ],
    "float": [
        "float(<size>)",
        "math.sqrt(<size>)",
        "math.log(<size> + 1)",
        "<size> * <real>",
        "<size> ** -0.5",
    ],
    "relation": ["==", "!=", "<", ">", ">="],
    "comparison": [
        "<int> <relation> <small>",
        "<size> <relation> <small>",
        "<size> % <divisor>",
        "len(x) > 1",
        "x.shape[0] <relation> x.shape[1]",
        "<size> in (1, 3)",
    ],
    "test": ["<comparison>"] * 4 + ["<comparison> and <comparison>", "not (<comparison>) or <comparison>"],
    "step": [
        "x = x.tanh()",
        "x = x * <real> + 1",
        "x = x - x.mean(<axis>, keepdim=True)",
        "x = x.softmax(<axis>)",
        "x = x.t()",
        "x = x.amax(<axis>, keepdim=True)",
        "x = x + (x[:1] if <comparison> else x).cos()",
        "x = x.flip(<axis>)",
        "x = x[:, ::2]",
        "x = x[-<small>:]",
        "x = x[:, : <int> + 1]",
        "x = torch.cat([x, x[:1] * 2])",
        "x = F.pad(x, (0, <small>))",
        "x = F.pad(x, (0, -x.shape[1] % <divisor>))",
        "x = F.conv1d(x[:, None], self.kernel, padding=1).sum(1)",
        "x = x + <int>",
        "x = x * <float>",
        "x = x / (<int> + 1)",
        "x = x.roll(<int>, <axis>)",
    ],
    "kept": ["x[x > <real>]", "x[x[:, 0] > <real>]", "torch.nonzero(x[0] > <real>).float()"],
    "empty": ["kept.numel() == 0", "len(kept) < 1", "not kept.shape[0]"],
    "statement": [
        "<step>",
        "<step>",
        "if <test>:\n    <step>",
        "if <test>:\n    <step>",
        "if <test>:\n    <step>\nelse:\n    <step>",
        "if <test>:\n    <step>\nelif <comparison>:\n    <step>",
        "if <test>:\n    return x * 2",
        "if x.shape[1] > <divisor>:\n    x = F.max_pool1d(x[None], 2)[0]",
        "if len(x) > 2:\n    x = x[1:-1] + x[2]",
        "if x.shape[1] % 2 == 0:\n    x = x.reshape(len(x) * 2, -1)",
        "while x.shape[1] > <divisor>:\n    x = x[:, ::2] * 1.5",
        "for _ in range(<size> % <divisor>):\n    x = x.sin()",
        "x = torch.cat([part.softmax(1) for part in x.split(<divisor>, 1)], 1)",
        "x = x + sum(part.mean() for part in x.chunk(<divisor>))",
        "kept = <kept>\nif <empty>:\n    x = x + 1\nelse:\n    x = x - kept.max()",
        "kept = <kept>\nif len(kept) > <small>:\n    x = x * kept.mean()",
        "kept = x[x[:, 0] > <real>]\nif len(kept) > 0:\n    x = x + kept[0]",
        "kept = <kept>\nx = x + kept.sum() / max(len(kept), 1)",
        "x = x + x[:, : int((x[0] > <real>).sum())].sum(1, keepdim=True)",
        "if (x > <real>).any():\n    <step>",
    ],
}


def layers(random):
    """The lines of each submodule."""
    if random.random() < 0.6:
        return [
            [line for _ in range(random.randint(2, 4)) for line in expanded(GRAMMAR, "statement", random)]
        ]
    return [expanded(GRAMMAR, "statement", random) for _ in range(random.randint(3, 5))]
