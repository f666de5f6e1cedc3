"""Text for the demo: read it, split it, and cut it into windows of character ids."""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np


def read_text(path: Path | None) -> str:
    """A UTF-8 file, or UTF-16 with a byte-order mark, with any line ends. By default, Python's help topics."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n\n".join(topics.values())
    utf16 = path.read_bytes()[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        return path.read_text(encoding="utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8. Save the file as UTF-8.") from None


class Corpus:
    def __init__(self, text: str, context: int) -> None:
        # A paragraph that stood on both sides of the split would make validation a test of memory.
        paragraphs = dict.fromkeys(part for part in re.split(r"\n\s*\n", text.strip()) if part.strip())
        points = np.frombuffer("\n\n".join(paragraphs).encode("utf-32-le"), np.uint32)
        if len(points) < 20 * (context + 1):
            raise ValueError(
                f"it has {len(points)} characters without repeated paragraphs; {20 * (context + 1)} are needed."
            )
        self.alphabet, ids = np.unique(points, return_inverse=True)
        stretches = np.array_split(ids.astype(np.int64), 100 if len(ids) >= 1000 * context else 10)
        self.validation = np.concatenate(stretches[9::10])
        self.train = np.concatenate([stretch for i, stretch in enumerate(stretches) if i % 10 != 9])

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(map(chr, self.alphabet[list(ids)]))

    def unigram_entropy(self) -> float:
        shares = np.unique(self.train, return_counts=True)[1] / len(self.train)
        return float(-(shares * np.log(shares)).sum())

    def training_windows(self, step: int, count: int, context: int, seed: int = 0) -> np.ndarray:
        """A function of the step alone, so that a resumed run, on any number of ranks, sees the same batches."""
        starts = np.random.default_rng([seed, step]).integers(len(self.train) - context, size=count)
        return self.train[starts[:, None] + np.arange(context + 1)]

    def validation_windows(self, count: int, context: int) -> np.ndarray:
        starts = np.linspace(0, len(self.validation) - context - 1, count).astype(int)
        return self.validation[starts[:, None] + np.arange(context + 1)]
