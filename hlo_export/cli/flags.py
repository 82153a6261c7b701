"""Reading flags of the form NAME=VALUE."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import click

from hlo_export.errors import FormatError
from shape_inference import DimRange


def _assignment(flag: str, text: str, form: str) -> tuple[str, str]:
    name, found, value = (part.strip() for part in unicodedata.normalize("NFKC", text).partition("="))
    if not (name and found):
        raise FormatError(f"{flag} {text!r} must have the form {form}")
    return name, value


def by_name(flag: str, texts: Sequence[str], form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in (_assignment(flag, text, form) for text in texts):
        if found.setdefault(name, value) != value:
            raise FormatError(f"{flag} is given twice for {name}")
    return found


def whole(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def parse_range(name: str, text: str) -> DimRange:
    ends = [end.strip() for end in text.split(":")]
    if not name.isidentifier() or len(ends) != 2 or any(end and whole(end) is None for end in ends):
        raise FormatError(f"--dim {name}={text} must have the form NAME=MIN:MAX, as in batch=1:8")
    low, high = int(ends[0] or 1), whole(ends[1])
    if high is not None and high < low:
        raise FormatError(f"--dim {name}={text} has its max below its min")
    return DimRange(name, low, high)


def parse_ranges(texts: Sequence[str]) -> dict[str, DimRange]:
    """A single size is a range too."""
    ranges = {}
    for name, text in by_name("--dim", texts, "NAME=SIZE or NAME=MIN:MAX").items():
        if ":" not in text and whole(text) is None:
            raise FormatError(f"--dim {name} must be one whole number or MIN:MAX, not {text!r}")
        ranges[name] = parse_range(name, text if ":" in text else f"{text}:{text}")
    return ranges


def first_given(options: Mapping[str, Any]) -> str | None:
    """The flag of one of these options of the running command."""
    for option in click.get_current_context().command.params:
        value = options.get(option.name or "")
        if value:
            return option.opts[0]
        if value is False and option.secondary_opts:
            return option.secondary_opts[0]
    return None


def parse_buckets(texts: Sequence[str]) -> dict[str, list[int]]:
    """A Dim may be named in several flags."""
    buckets: dict[str, list[int]] = {}
    for name, text in (_assignment("--bucket", each, "NAME=SIZE,SIZE") for each in texts):
        values = [whole(word) for word in re.split(r"[,\s]+", text.strip("[](), "))]
        if None in values:
            raise FormatError(f"--bucket {name} must be whole numbers between commas, not {text!r}")
        buckets.setdefault(name, []).extend(value for value in values if value is not None)
    return buckets


def parse_integer_io(texts: Sequence[str]) -> Any:
    """As `integer_io=` takes it."""
    ports = {}
    for text in texts:
        name, _, spec = text.rpartition("=")
        dtype, *numbers = re.split(r"[:,]", spec.strip("[]() "))
        try:
            ports[name.strip()] = (dtype, *(float(Fraction(n.replace(" ", ""))) for n in numbers))
        except (ValueError, ArithmeticError):
            raise FormatError(f"--integer-io takes [NAME=]DTYPE[:SCALE:ZERO], not {text!r}") from None
    if "" in ports and len(texts) > 1:
        raise FormatError("--integer-io must name its tensor if it is given more than once")
    return ports.get("", ports or None)
