"""Narrows down the names that a pattern can match, so that a pattern for each tensor takes linear time in all."""

from __future__ import annotations

import re
from collections.abc import Sequence

_LONGEST_FRAGMENT = 12  # Indexing every fragment of a word would take cubic time.
_WORD = re.compile(r"[A-Za-z]+|[0-9]+")
# Names, escaped punctuation, anchors and wildcards. A match of such a pattern contains every word in it.
_PLAIN = re.compile(r"(?:\.[*+]?|[\w^$@/:-]|\\\W)*")


class NameIndex:
    def __init__(self, names: Sequence[Sequence[str]]) -> None:
        """Each parameter may have several names."""
        self._count = len(names)
        self._by_word: dict[str, set[int]] = {}
        for index, own in enumerate(names):
            for word in _WORD.findall(" ".join(own)):
                self._by_word.setdefault(word, set()).add(index)
        self._words_containing: dict[str, set[str]] = {}
        for word in self._by_word:
            for start in range(len(word)):
                for stop in range(start + 1, min(start + _LONGEST_FRAGMENT, len(word)) + 1):
                    self._words_containing.setdefault(word[start:stop], set()).add(word)
        self._by_fragment: dict[str, set[int]] = {}

    def candidates(self, regex: re.Pattern[str]) -> Sequence[int]:
        """In order, the parameters that it may match."""
        plain = regex.flags == re.UNICODE and _PLAIN.fullmatch(regex.pattern)
        holders = sorted(map(self._holders, _WORD.findall(regex.pattern)), key=len) if plain else []
        return sorted(holders[0].intersection(*holders[1:])) if holders else range(self._count)

    def _holders(self, fragment: str) -> set[int]:
        if fragment not in self._by_fragment:
            words = self._words_containing.get(fragment[:_LONGEST_FRAGMENT], ())
            self._by_fragment[fragment] = set[int]().union(*(self._by_word[word] for word in words))
        return self._by_fragment[fragment]
