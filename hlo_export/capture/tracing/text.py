"""Text that is made from a stand-in.

It is an ordinary `str` with a token such as `<size n + 1>` in place of the digits, so it survives any way of
joining strings. In a message it stays so. Where it is compared, looked up or parsed, it is resolved.
"""

import re
import string
from collections.abc import Callable
from typing import Any

TOKEN = re.compile(r"(<(?:size|value) [^<>]*>)")
_CONVERSION = re.compile(r"%(?:\(([^)]*)\))?([-#0 +]*\d*(?:\.\d*)?[hlL]?[a-zA-Z%])")
_INTEGER = r"(0|-?[1-9]\d*)"


class Texts(string.Formatter):
    """The tokens of one trace. Its `format` is `str.format` for text with tokens."""

    def __init__(self, on_token: Callable[[], None]) -> None:
        self._on_token = on_token
        self._resolvers: dict[str, Callable[[], str]] = {}
        self._sources: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._resolvers)

    def for_size(self, size: Any, spelling: str) -> str:
        """Return the token for the plain digits of an int. Equal spellings get the same one."""
        return self._added(f"<size {spelling}>", size, lambda: str(size.plain()))

    def for_value(self, value: Any, resolve: Callable[[], str]) -> str:
        """Return a new token for any other text of `value`, which `resolve` computes."""
        return self._added(f"<value {len(self._resolvers)}>", value, resolve)

    def format_field(self, value: Any, format_spec: str) -> str:
        """Text is padded or cut only once its length is known."""
        if self.is_unresolved(format_spec):
            return self.for_value(format_spec, lambda: self._formatted(value, self.resolved(format_spec)))
        if format_spec and self.is_unresolved(value):
            return self.for_value(value, lambda: self._formatted(value, format_spec))
        return format(value, format_spec)

    def _formatted(self, value: Any, spec: str) -> str:
        return self.resolved(format(self.resolved(value) if isinstance(value, str) else value, spec))

    def _added(self, token: str, source: Any, resolve: Callable[[], str]) -> str:
        self._on_token()
        self._resolvers[token] = resolve
        self._sources[token] = source
        return token

    def sources(self, text: str) -> list[Any]:
        """Return the stand-ins that `text` was made from."""
        return [self._sources[token] for token in TOKEN.findall(text) if token in self._sources]

    def is_unresolved(self, value: Any) -> bool:
        return isinstance(value, str) and bool(self) and bool(self.sources(value))

    def resolved(self, text: str) -> str:
        """Return the text on this path, which is a path of its own for each that it can be."""
        return TOKEN.sub(lambda found: self._resolvers.get(found[0], found.group)(), text)

    def equations(self, left: str, right: str) -> list[tuple[Any, Any]] | None:
        """Return the pairs that are equal exactly if the texts are, or None if those always differ.

        Whole ints between other characters are paired up, so that a wide range is not tried value by value.
        """
        if left == right:
            return []
        if not self.is_unresolved(left):
            left, right = right, left
        if (own := self._parts(left)) is not None:
            literals, sizes = own
            if not self.is_unresolved(right):
                found = re.fullmatch(_INTEGER.join(map(re.escape, literals)), right)
                return found and list(zip(sizes, map(int, found.groups()), strict=True))
            if (other := self._parts(right)) is not None and other[0] == literals:
                return list(zip(sizes, other[1], strict=True))
        return [] if self.resolved(left) == self.resolved(right) else None

    def _parts(self, text: str) -> tuple[list[str], list[Any]] | None:
        """Split `text` into its literal parts and its ints, if the text alone tells where each int ends."""
        parts = TOKEN.split(text)
        literals, tokens = parts[::2], parts[1::2]
        if not all(token.startswith("<size") and token in self._sources for token in tokens):
            return None
        if any(not between or between[0].isdigit() for between in literals[1:-1]):
            return None
        return literals, [self._sources[token] for token in tokens]


def with_tokens(template: str, values: Any, token_for: Callable[[str, Any], str | None]) -> tuple[str, Any]:
    """Rewrite `template % values`, where `%d` and `%f` would need plain numbers, to take their text."""
    if isinstance(values, dict) or "*" in template:
        return template, values
    pending = list(values) if isinstance(values, tuple) else [values]
    done = []

    def rewritten(found: re.Match[str]) -> str:
        if found[0] == "%%" or not pending:
            return found[0]
        value = pending.pop(0)
        if found[0] in ("%s", "%r") or (token := token_for(found[0], value)) is None:
            done.append(value)
            return found[0]
        done.append(token)
        return "%s"

    return _CONVERSION.sub(rewritten, template), (*done, *pending)
