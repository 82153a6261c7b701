"""Guessing the next tokens from an earlier part of the text, and computing their logits in one call.

The guesses decide only which logits are computed ahead, never which token is picked. So the tokens are the
same as without them, as long as `lookahead` gives the very bits that `decode` gives. That depends on the
CPU's kernels, so it is tried once for each loaded file, and a file that fails gets no drafts.
"""

import collections
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hlo_export.generation.contract import DRAFT

if TYPE_CHECKING:
    from hlo_export.generation.decoding import Session

# How many of the last tokens an earlier place must share: after a right draft, at first, and at most.
# Each wrong draft asks one more of the next.
_SHORTEST_MATCH, _FIRST_MATCH, _LONGEST_MATCH = 2, 4, 8
_CANDIDATES = 16  # earlier places that are compared

_IS_EXACT: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


class Matcher:
    """Finds what followed the last few tokens when they came before."""

    def __init__(self, source: Sequence[int]) -> None:
        """`source` has tokens that the text may copy, besides its own."""
        self._tokens, self._before_text = list(source), len(source)
        self._ends: dict[tuple[int, ...], list[int]] = collections.defaultdict(list)
        self._indexed = _SHORTEST_MATCH

    def draft(self, text: Sequence[int], least: int) -> list[int]:
        """Return what followed the longest and latest match, if that has at least `least` tokens."""
        tokens = self._tokens
        tokens += text[len(tokens) - self._before_text :]
        for end in range(self._indexed, len(tokens)):
            self._ends[tuple(tokens[end - _SHORTEST_MATCH : end])].append(end)
            self._indexed = end + 1
        ends = self._ends.get(tuple(tokens[-_SHORTEST_MATCH:]), [])[-_CANDIDATES:]
        length, end = max(((self._shared(end), end) for end in ends), default=(0, 0))
        if length < least:
            return []
        return (tokens[end : end + DRAFT] * DRAFT)[:DRAFT]  # a match that runs into the end repeats

    def _shared(self, end: int) -> int:
        most = min(end, _LONGEST_MATCH)
        return next((n for n in range(most) if self._tokens[end - 1 - n] != self._tokens[-1 - n]), most)


class Drafter:
    """Gives the logits that its session would, with fewer calls where the text repeats."""

    def __init__(self, session: "Session", end: int) -> None:
        """The text will have at most `end` tokens."""
        self._session, self._end = session, end
        self._matcher = Matcher([] if session.source_ids is None else session.source_ids[0].tolist())
        self._least = _FIRST_MATCH
        self._ahead: list[tuple[int, np.ndarray]] = []  # the tokens of a draft, each with the logits after it

    def logits_after(self, text: Sequence[int]) -> np.ndarray:
        """`text` is that of the last call, and one more token."""
        if self._ahead:
            guess, logits = self._ahead.pop(0)
            if guess == text[-1]:
                self._least = _SHORTEST_MATCH
                return logits
            if len(self._ahead) == DRAFT - 1:
                self._least = min(self._least + 1, _LONGEST_MATCH)
            self._ahead = []
        session, file = self._session, self._session.lookahead_file
        may_draft = len(text) + DRAFT <= self._end and _IS_EXACT.get(file, True)
        draft = self._matcher.draft(text, self._least) if may_draft else []
        if not draft or not session.can_look_ahead(text, draft):
            return session.logits_after(text)
        rows = session.logits_ahead(text, draft)
        if file not in _IS_EXACT:
            own = [session.logits_after([*text, *draft[:count]]) for count in (0, 1)]
            _IS_EXACT[file] = np.array_equal(rows[:2], own)
            if not _IS_EXACT[file]:
                return own[0]
        self._ahead = list(zip(draft, rows[1:], strict=True))
        return rows[0]
