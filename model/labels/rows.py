"""Label sets by row, as they are written and stored: each is a list of numbered (name, value) pairs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import (
    arrow_of,
    expand_ranges,
    offsets_of,
)

from .column import LabelColumn, sorted_dictionary, string_bytes

METRIC_NAME = "__name__"
# A pair's number, with the temporaries that gather, renumber and sort it.
PAIR_BYTES = 48


def format_labels(labels: Mapping[str, str]) -> str:
    """A label set as it appears in messages: `{a="1", "b.c"="2"}`."""

    def quote(text: str) -> str:
        return orjson.dumps(text).decode()

    pairs = (
        f"{name if name.isascii() and name.isidentifier() else quote(name)}={quote(value)}"
        for name, value in sorted(labels.items())
    )
    return "{" + ", ".join(pairs) + "}"


@dataclass(frozen=True, slots=True)
class LabelRows:
    """Set `i` holds the pairs numbered `pairs[offsets[i]:offsets[i + 1]]`, in any order.

    Pair `p` is `names[p]=values[p]`. The same pair may have several numbers. Within a set, names are
    unique and no name or value is empty. `__name__` is a pair like any other.
    """

    offsets: NDArray[np.int64]
    pairs: NDArray[np.int32]
    names: pa.StringArray
    values: pa.StringArray

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @classmethod
    def from_dicts(cls, label_sets: Iterable[Mapping[str, str]]) -> LabelRows:
        """For small inputs: this runs Python for every label."""
        numbers: dict[tuple[str, str], int] = {}
        rows = [
            [numbers.setdefault(pair, len(numbers)) for pair in labels.items() if pair[1]]
            for labels in label_sets
        ]
        return cls(
            offsets_of(np.array([len(row) for row in rows], np.int64)),
            np.array([pair for row in rows for pair in row], np.int32),
            pa.array([name for name, _ in numbers], pa.string()),
            pa.array([value for _, value in numbers], pa.string()),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[LabelRows]) -> LabelRows:
        if len(parts) == 1:
            return parts[0]
        first_pairs = offsets_of(np.array([len(part.names) for part in parts])).tolist()
        return cls(
            offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
            np.concatenate([part.pairs + first for part, first in zip(parts, first_pairs, strict=False)]),
            pa.concat_arrays([part.names for part in parts]),
            pa.concat_arrays([part.values for part in parts]),
        )

    def take(self, rows: NDArray[Any]) -> LabelRows:
        """The given sets, with only the pairs that they use."""
        some = self.reordered(rows)
        used = np.zeros(len(self.names), np.bool_)
        used[some.pairs] = True
        kept = arrow_of(np.flatnonzero(used))
        renumbered = np.cumsum(used, dtype=np.int32) - np.int32(1)
        return LabelRows(some.offsets, renumbered[some.pairs], self.names.take(kept), self.values.take(kept))

    def column(self, name: str) -> LabelColumn:
        # SQL's processes use this module too, and do without numba.
        from promlake.model.dictionaries import column_of_pairs

        return LabelColumn(*column_of_pairs(self.offsets, self.pairs, self.names, self.values, name))

    @classmethod
    def of_used(
        cls,
        offsets: NDArray[np.int64],
        pairs: NDArray[Any],
        names_of: Callable[[NDArray[Any]], tuple[pa.StringArray, NDArray[Any]]],
        values: pa.StringArray,
    ) -> LabelRows:
        """With copies of only the pairs in use. `names_of` gives some names, and each pair's among them."""
        used, numbers = np.unique(pairs, return_inverse=True)
        names, places = names_of(used)
        text_bytes = int(string_bytes(names, places).sum() + string_bytes(values, used).sum())
        with work.holding(3 * text_bytes):
            return cls(
                offsets, numbers.astype(np.int32), names.take(arrow_of(places)), values.take(arrow_of(used))
            )

    @classmethod
    def side_by_side(cls, parts: Sequence[LabelRows]) -> LabelRows:
        """Each set has its pairs from all the parts, in name order. Equal names keep the parts' order."""
        whole, size = cls.concatenate(parts), len(parts[0])
        sets = np.tile(np.arange(size), len(parts)).repeat(np.diff(whole.offsets))
        ranks, names = sorted_dictionary(whole.names)
        order = np.argsort(sets * len(names) + ranks[whole.pairs], kind="stable")
        return cls(
            sum(part.offsets for part in parts[1:]) + parts[0].offsets, whole.pairs[order], *whole.texts
        )

    @property
    def texts(self) -> tuple[pa.StringArray, pa.StringArray]:
        return self.names, self.values

    @property
    def size_bytes(self) -> int:
        return self.offsets.nbytes + self.pairs.nbytes + self.names.nbytes + self.values.nbytes

    def reordered(self, rows: NDArray[Any]) -> LabelRows:
        """Like `take`, but with all the pairs."""
        lengths = self.offsets[rows + 1] - self.offsets[rows]
        return LabelRows(
            offsets_of(lengths), self.pairs[expand_ranges(self.offsets[rows], lengths)], *self.texts
        )

    def where(self, wanted: NDArray[np.bool_]) -> LabelRows:
        """`wanted` has a flag for each entry of `pairs`."""
        return LabelRows(offsets_of(wanted)[self.offsets], self.pairs[wanted], *self.texts)

    def with_names(self, is_wanted: Callable[[str], bool]) -> LabelRows:
        codes, names = sorted_dictionary(self.names)
        return self.where(np.fromiter(map(is_wanted, names.to_pylist()), np.bool_)[codes][self.pairs])

    def sums(self, amounts: NDArray[Any]) -> NDArray[np.int64]:
        """For each set, the total of its pairs' amounts."""
        return np.diff(offsets_of(amounts[self.pairs])[self.offsets])

    def in_name_order(self, rows: NDArray[np.int64]) -> LabelRows:
        """Like `take`, with each set's pairs sorted."""
        with work.holding(PAIR_BYTES * int((self.offsets[rows + 1] - self.offsets[rows]).sum())):
            some = self.reordered(rows)
            some = LabelRows.of_used(some.offsets, some.pairs, lambda used: (self.names, used), self.values)
            return LabelRows.side_by_side([some])
