"""Reads several streams of series side by side, holding one block of each."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .keys import Key, Keys, unite
from .rows import Assembled, Piece

# Some whole series, and their rows. A stream's blocks follow each other in key order.
Block = tuple[Keys, Assembled]


class Share(NamedTuple):
    """What one of the streams, by its position, has of some keys."""

    stream: int
    piece: Piece


def side_by_side(
    streams: Sequence[Iterable[Block]], most_series: int = 2**62
) -> Iterator[tuple[Keys, list[Share]]]:
    """Every key once and in order, with all its rows. A share has at most `most_series`."""
    cursors = [_Cursor(position, iter(stream)) for position, stream in enumerate(streams)]
    while cursors := [cursor for cursor in cursors if cursor.fill()]:
        # No series spans blocks, so every row up to this key is now in memory.
        frontier = min(cursor.last_key(most_series) for cursor in cursors)
        taking = [(cursor, end) for cursor in cursors if (end := cursor.end_through(frontier)) > cursor.first]
        keys, targets = unite([cursor.keys.take(slice(cursor.first, end)) for cursor, end in taking])
        yield keys, [cursor.take(end, at) for (cursor, end), at in zip(taking, targets, strict=True)]


class _Cursor:
    def __init__(self, stream: int, blocks: Iterator[Block]) -> None:
        self._stream, self._blocks = stream, blocks
        self.keys, self.first = Keys.none(), 0

    def fill(self) -> bool:
        while self.first == len(self.keys):
            if (block := next(self._blocks, None)) is None:
                return False
            (self.keys, self._rows), self.first = block, 0
        return True

    def last_key(self, most_series: int) -> Key:
        end = self.first + most_series
        return self.keys[end - 1] if end < len(self.keys) else self.keys.span[1]

    def end_through(self, key: Key) -> int:
        return len(self.keys) if key == self.keys.span[1] else self.keys.count_through(key)

    def take(self, end: int, targets: NDArray[np.int64]) -> Share:
        first, self.first = self.first, end
        return Share(self._stream, self._rows.piece(first, end, targets))
