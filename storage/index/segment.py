"""An index segment: the ids, fingerprints and labels of a fixed set of series of one day."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common import durable, work
from promlake.common.arrays import StringBuffers, arrow_of, offsets_of, ranges_within, string_buffers
from promlake.common.cache import Cache
from promlake.common.lazy import lazy
from promlake.common.units import KIB, MIB
from promlake.model.keys import Keys, table_size
from promlake.model.labels import (
    FEW_NAMES,
    METRIC_NAME,
    MOST_PACKED_SETS,
    ONLY_EMPTY,
    PAIR_BYTES,
    Dictionaries,
    LabelColumn,
    LabelRows,
    LabelTable,
    PackedLabels,
    sorted_dictionary,
)
from promlake.model.matchers import Matcher, Selector
from promlake.model.strong_fingerprint import are_strong
from promlake.storage.wal.records import SeriesRecord

from . import segment_kernels as kernels

# Large enough that a query visits few segments, small enough that building one takes under 100 MB.
TARGET_SERIES = 256 * 1024
_PAIRS_PER_PASS = 1 << 20
_NO_ROWS, _NO_FLAGS = np.empty(0, np.int64), np.empty(0, np.bool_)
_REMEMBERED_PAIRS, _REMEMBERED_CHARACTERS = 256, 128
# Dashboards and rules repeat their patterns, which take longer over a dictionary than the scan does.
_accepted_by_pattern: Cache[NDArray[np.bool_]] = Cache(8 * MIB)
# An empty field, whose presence spares readers of other segments a look at the fingerprints.
_STRONG = "has_strong_fingerprints"


class Segment:
    """Rows are sorted by metric and id, as in the sample files. Row numbers given to it must rise.

    `hours` says for each row which hours of the day have flushed data, and holds LIVE_BIT. It is
    replaced whole, never changed in place; all else is immutable.
    """

    def __init__(
        self, name: str, day: int, fields: Mapping[str, Any], hours: NDArray[np.uint32] | None = None
    ) -> None:
        self.name = name
        self.day = day
        self._identity = object()  # A key that keeps no arrays alive.
        # The name of a segment of the day before whose files hold exactly these series, if that is known.
        self.same_series_as: str | None = None
        self.has_strong_fingerprints = _STRONG in fields
        self.names: list[str] = fields["names"].to_pylist()
        self._name_numbers = dict(zip(self.names, range(len(self.names)), strict=True))
        self.use_arrays(fields)
        # As memoryviews, which `bisect` reads quickly.
        self._first_rows = np.ascontiguousarray(fields["blocks"][:, kernels.FIRST_ROW]).data
        self._block_metrics = np.ascontiguousarray(fields["blocks"][:-1, kernels.METRIC]).data
        self._block_sizes = np.diff(fields["blocks"][:, kernels.FIRST_ROW])
        # The codes of the names and values that were lately matched, and 0 for those that it lacks.
        self._pair_codes: dict[tuple[str, str], int] = {}
        self.cached_bytes = 0  # What a cache last counted it as.
        self._buffers: dict[str, StringBuffers] = {}
        self.set_hours(np.zeros(len(self.ids), np.uint32) if hours is None else hours)

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def build(cls, records: Sequence[SeriesRecord], name: str | None = None) -> Segment:
        return cls(name or durable.unique_name(), records[0].day, _encode(records))

    @property
    def size_bytes(self) -> int:
        return self._field_bytes + 12 * len(self)

    @lazy
    def _field_bytes(self) -> int:
        return sum(field.nbytes for field in self.fields.values())

    def use_arrays(self, fields: Mapping[str, Any]) -> None:
        """Any that come later must hold the same as the first."""
        self.fields = fields
        self.ids: NDArray[np.int64] = fields["ids"]
        self.fingerprints: NDArray[np.uint64] = fields["fingerprints"]
        self._columns = (fields["blocks"], fields["columns"], fields["words"])
        self._dictionaries = Dictionaries(fields["values"], fields["first_pairs"], self._name_numbers)

    def set_hours(self, hours: NDArray[np.uint32]) -> None:
        # In this order, a reader never pairs a summary that is too narrow with the new hours.
        self.any_hours = int(np.bitwise_or.reduce(hours))
        self.hours = hours
        self.common_hours = int(np.bitwise_and.reduce(hours))

    def hours_of(self, rows: NDArray[np.int64]) -> NDArray[np.uint32]:
        return self.hours[rows]

    def ids_of(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.ids[rows]

    def fingerprints_of(self, rows: NDArray[np.int64]) -> NDArray[np.uint64]:
        return self.fingerprints.take(rows, axis=0)

    def values(self, name: str) -> pa.StringArray:
        """The dictionary of one label."""
        return self._dictionaries.of(name) if name in self._name_numbers else ONLY_EMPTY

    def count_values(self, name: str) -> int:
        """The length of `values`, without reading them."""
        number, first_pairs = self._name_numbers.get(name), self.fields["first_pairs"]
        return 1 if number is None else int(first_pairs[number + 1] - first_pairs[number])

    def match(self, selectors: Sequence[Selector]) -> NDArray[np.int64]:
        """The rows that match any of the selectors; with none, every row."""
        if len(selectors) <= 1:
            return self._match_one(selectors[0] if selectors else ())
        matched = np.zeros(len(self), np.bool_)
        for selector in selectors:
            work.checkpoint()
            matched[self._match_one(selector)] = True
        return np.flatnonzero(matched)

    def column(self, name: str, rows: NDArray[np.int64]) -> LabelColumn:
        return LabelColumn(self.codes(name, rows), self.values(name))

    def codes(self, name: str, rows: NDArray[np.int64]) -> NDArray[np.int32]:
        """Positions in `values`."""
        codes = np.zeros(len(rows), np.int32)
        if name in self._name_numbers:
            kernels.read_column(*self._columns, self._name_numbers[name], rows, codes)
        return codes

    def names_used(self, rows: NDArray[np.int64]) -> list[str]:
        used = np.zeros(len(self.names), np.bool_)
        kernels.mark_names(*self._columns, rows, used)
        return [self.names[number] for number in used.nonzero()[0].tolist()]

    def labels(self, rows: NDArray[np.int64]) -> LabelTable:
        if (packed := self._packed(rows)) is not None:
            return LabelTable.from_packed(packed)
        names = self.names_used(rows)
        width = float(self._widths(rows)[1].mean()) if len(names) > FEW_NAMES else None
        return LabelTable(
            len(rows), names, lambda name: self.column(name, rows), lambda some: self._rows(rows[some]), width
        )

    def keys(self, rows: NDArray[np.int64]) -> Keys:
        if (block := self._block_of(rows)) is None or not (code := self._block_metrics[block]):
            return Keys(self.column(METRIC_NAME, rows), self.ids_of(rows))
        metrics = LabelColumn(np.empty(len(rows), np.int32), self.values(METRIC_NAME))
        metrics.codes.fill(code)
        return Keys.of_metric(self._dictionaries.text(METRIC_NAME, code), metrics, self.ids_of(rows))

    def label_rows(self, *, with_metric: bool = True) -> LabelRows:
        skipped = -1 if with_metric else self._name_numbers.get(METRIC_NAME, -1)
        return LabelRows(
            *self._pairs(np.arange(len(self)), skipped), self.pair_names(), self.fields["values"]
        )

    def pair_names(self) -> pa.StringArray:
        """The label to which each entry of the joined dictionaries belongs."""
        numbers = np.repeat(np.arange(len(self.names)), np.diff(self.fields["first_pairs"]))
        return self.fields["names"].take(arrow_of(numbers))

    def count_pairs(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each entry of the joined dictionaries, how many of the rows have it."""
        counts = np.zeros(len(self.fields["values"]), np.int64)
        for first, end in ranges_within(offsets_of(self._widths(rows)[1]), _PAIRS_PER_PASS):
            work.checkpoint()
            counts += np.bincount(self._pairs(rows[first:end])[1], minlength=len(counts))
        return counts

    def pairs(self, numbers: NDArray[Any]) -> tuple[pa.StringArray, NDArray[np.int64]]:
        """The names, and which of them each of these entries of the joined dictionaries belongs to.

        Their values can then be read.
        """
        self._need_pairs(numbers)
        return self.fields["names"], self.fields["first_pairs"].searchsorted(numbers, "right") - 1

    def to_record(self) -> SeriesRecord:
        return SeriesRecord(self.day, self.ids, self.fingerprints, self.label_rows())

    def record_of(self, rows: NDArray[np.int64]) -> SeriesRecord:
        """These may come in any order."""
        return SeriesRecord(self.day, self.ids_of(rows), self.fingerprints_of(rows), self._rows(rows))

    def look_up(self, fingerprints: NDArray[np.uint64], found_ids: NDArray[np.int64]) -> None:
        """Fill in the ids, still negative, of the fingerprints that this segment has."""
        kernels.look_up_ids(self.fingerprints, self.ids, self._lookup_table, fingerprints, found_ids)

    def rows_of(self, fingerprints: NDArray[np.uint64]) -> NDArray[np.int64]:
        """-1 for those that it lacks."""
        rows = np.full(len(fingerprints), -1, np.int64)
        kernels.look_up_ids(self.fingerprints, _NO_ROWS, self._lookup_table, fingerprints, rows)
        return rows

    @lazy
    def _lookup_table(self) -> NDArray[np.uint32]:
        table = np.zeros(table_size(len(self)), np.uint32)
        kernels.fill_lookup(self.fingerprints, table)
        return table

    def _block_of(self, rows: NDArray[np.int64]) -> int | None:
        """None unless they are a few, and all in one."""
        if not 0 < len(rows) <= MOST_PACKED_SETS:
            return None
        end = bisect.bisect_right(self._first_rows, rows.item(0))
        return end - 1 if rows.item(-1) < self._first_rows[end] else None

    def _packed(self, rows: NDArray[np.int64]) -> PackedLabels | None:
        if (block := self._block_of(rows)) is None:
            return None
        blocks = self._columns[0]
        width = blocks.item(block + 1, kernels.FIRST_COLUMN) - blocks.item(block, kernels.FIRST_COLUMN)
        if width > FEW_NAMES:
            return None
        numbers, codes = np.empty(width, np.int64), np.empty((width, len(rows)), np.int32)
        count = kernels.read_columns(*self._columns, block, rows, numbers, codes)
        names = tuple(map(self.names.__getitem__, numbers.tolist()[:count]))
        return PackedLabels(names, codes[:count], self._dictionaries)

    def _widths(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each row's block, and how many labels that block has."""
        blocks = self.fields["blocks"]
        numbers = blocks[:, kernels.FIRST_ROW].searchsorted(rows, "right") - 1
        return numbers, np.diff(blocks[:, kernels.FIRST_COLUMN])[numbers]

    def _pairs(
        self, rows: NDArray[np.int64], skipped: int = -1
    ) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        blocks, widths = self._widths(rows)
        offsets, pairs = np.zeros(len(rows) + 1, np.int64), np.empty(widths.sum(), np.int32)
        kernels.list_pairs(*self._columns, self.fields["first_pairs"], skipped, rows, blocks, offsets, pairs)
        return offsets, pairs[: offsets[-1]]

    def _rows(self, rows: NDArray[np.int64]) -> LabelRows:
        """These may come in any order."""
        with work.holding(4 * int(self._widths(rows)[1].sum())):
            offsets, pairs = self._pairs(rows)
        with work.holding(PAIR_BYTES * len(pairs)):
            self._need_pairs(pairs)
            return LabelRows.of_used(offsets, pairs, self.pairs, self.fields["values"])

    def _need_columns(self, blocks: NDArray[np.int64], names: Sequence[int]) -> None:
        """Called before these labels are matched in these blocks, for a segment that is not all in memory."""

    def _need_pairs(self, numbers: NDArray[Any]) -> None:
        """Likewise, before these entries of the joined dictionaries are read."""

    def _accepted(self, matcher: Matcher) -> NDArray[np.bool_]:
        """Which entries of its label's dictionary match."""
        if matcher.name not in self._name_numbers:
            return np.array([matcher.matches_empty])
        if matcher.is_pattern:
            if (accepted := _accepted_by_pattern.get((self._identity, matcher))) is None:
                accepted = matcher.accepts(self.values(matcher.name))
                size_bytes = len(accepted) + sys.getsizeof(matcher.value) + KIB
                _accepted_by_pattern.put((self._identity, matcher), accepted, size_bytes)
            return accepted
        values = self.values(matcher.name)
        if matcher.name not in self._buffers:
            self._buffers[matcher.name] = string_buffers(values)
        return matcher.accepts(values, self._buffers[matcher.name])

    def _look_up_code(self, matcher: Matcher, pair: tuple[str, str]) -> int:
        code = int(self._accepted(matcher).argmax())
        if len(self._pair_codes) >= _REMEMBERED_PAIRS:
            self._pair_codes.clear()
        if len(pair[0]) + len(pair[1]) <= _REMEMBERED_CHARACTERS:
            self._pair_codes[pair] = code
        return code

    def _match_one(self, selector: Selector) -> NDArray[np.int64]:
        codes: dict[str, int] = {}
        others = []
        for matcher in reversed(selector):  # The metric mostly comes last, and rules out the most.
            if (pair := matcher.pair) is None:
                others.append(matcher)
                continue
            if (code := self._pair_codes.get(pair)) is None:
                code = self._look_up_code(matcher, pair)
            if not code or codes.setdefault(matcher.name, code) != code:
                return _NO_ROWS
        if (accepts := self._accepted_by_name(others) if others else {}) is None:
            return _NO_ROWS
        blocks = self._blocks_of(codes.pop(METRIC_NAME, 0), accepts.pop(METRIC_NAME, None))
        tests, first = [], 0
        for name, code in codes.items():
            tests.append((self._name_numbers[name], -code))
        for name, accepted in accepts.items():
            tests.append((self._name_numbers[name], first))
            first += len(accepted)
        self._need_columns(blocks, [number for number, _ in tests])
        size = self._block_sizes.item(blocks.item()) if len(blocks) == 1 else self._block_sizes[blocks].sum()
        rows, table = np.empty(size, np.int64), np.array(tests, np.int64).reshape(-1, 2)
        flags = np.concatenate([*accepts.values()]) if accepts else _NO_FLAGS
        count = kernels.match_rows(*self._columns, blocks, table, flags, rows)
        return rows if count == size else rows[:count].copy()

    def _accepted_by_name(self, matchers: Sequence[Matcher]) -> dict[str, NDArray[np.bool_]] | None:
        """The most selective label first, so that the others see few rows. None if nothing can match."""
        accepts: dict[str, NDArray[np.bool_]] = {}
        shares: dict[str, float] = {}
        for matcher in sorted(matchers, key=_cost_rank):
            name, accepted = matcher.name, self._accepted(matcher)
            if not (count := np.count_nonzero(accepted)):
                return None
            if count < len(accepted):
                accepts[name] = accepted & accepts[name] if name in accepts else accepted
                shares[name] = min(int(count) / len(accepted), shares.get(name, 1))
        return {name: accepts[name] for name in sorted(shares, key=shares.__getitem__)}

    def _blocks_of(self, metric: int, accepted: NDArray[np.bool_] | None) -> NDArray[np.int64]:
        """Of the metric with that code, or with 0 of all, as far as they are accepted."""
        metrics = self._block_metrics
        if metric:
            blocks = np.arange(bisect.bisect_left(metrics, metric), bisect.bisect(metrics, metric))
        else:
            blocks = np.arange(len(metrics))
        return blocks if accepted is None else blocks[accepted[np.asarray(metrics)[blocks]]]


def merge_segments(parts: Sequence[tuple[Segment, NDArray[np.int64] | None]]) -> Segment:
    """One segment of the given rows (None for all) of each, with their hours."""
    records = [part.to_record() if rows is None else part.to_record().take(rows) for part, rows in parts]
    hours = np.concatenate([part.hours if rows is None else part.hours[rows] for part, rows in parts])
    merged = Segment.build(records)
    carried = np.empty_like(hours)
    carried[np.argsort(merged.ids)] = hours[np.argsort(np.concatenate([record.ids for record in records]))]
    merged.set_hours(carried)
    return merged


def worth_merging(sizes: Sequence[int], allowed_small: int) -> list[int]:
    """Which segments to merge, once more than `allowed_small` are small.

    A segment joins only if the smaller ones add up to half its size, so that each series is rewritten
    a logarithmic number of times.
    """
    small = sorted((size, i) for i, size in enumerate(sizes) if size < TARGET_SERIES // 2)
    if len(small) <= allowed_small:
        return []
    chosen: list[int] = []
    total = 0
    for size, i in small:
        out_of_proportion = allowed_small > 1 and len(chosen) >= 2 and size > max(2 * total, 1024)
        if total >= TARGET_SERIES or out_of_proportion:
            break
        chosen.append(i)
        total += size
    return chosen


def _cost_rank(matcher: Matcher) -> tuple[bool, bool]:
    return matcher.is_pattern, matcher.name != METRIC_NAME


def _encode(records: Sequence[SeriesRecord]) -> dict[str, Any]:
    labels = LabelRows.concatenate([record.labels for record in records])
    ids = np.concatenate([record.ids for record in records])
    is_used = np.zeros(len(labels.names), np.bool_)
    is_used[labels.pairs] = True
    if not is_used.all():  # The same series must give the same bytes when an index is rebuilt.
        labels = labels.take(np.arange(len(labels)))
    if len(ids) >= 1 << kernels.ROW_BITS:
        raise ValueError(f"a segment cannot hold {len(ids)} series")
    pair_names, names = sorted_dictionary(labels.names)
    # One dictionary for each name, end to end, each sorted and starting with "".
    values = LabelColumn.from_strings(labels.values)
    stride = len(values.values)
    empties = np.arange(len(names) + 1) * stride
    pair_keys = pair_names.astype(np.int64) * stride + values.codes
    distinct, numbers = np.unique(np.concatenate([pair_keys, empties[:-1]]), return_inverse=True)
    first_pairs = distinct.searchsorted(empties)
    pair_codes = (numbers[: len(pair_keys)] - first_pairs[pair_names]).astype(np.int32)

    metrics = labels.column(METRIC_NAME).codes
    order = np.lexsort((ids, metrics))
    source = (labels.offsets, labels.pairs, pair_names, pair_codes)
    blocks, columns = np.empty((len(ids) + 1, 3), np.int64), np.empty((len(labels.pairs), 4), np.int64)
    seen = np.zeros((len(names), 3), np.int64)
    block_count, bit_count = kernels.plan_columns(order, metrics, *source, seen, blocks, columns)
    blocks = blocks[: block_count + 1].copy()
    columns = columns[: blocks[-1, kernels.FIRST_COLUMN]].copy()
    words = np.zeros(bit_count // 32 + 2, np.uint32)
    kernels.pack_columns(order, *source, blocks, columns, np.empty(len(names), np.int64), words)
    # What every reader needs comes first, so that one request to a bucket gets it.
    return {
        "names": names,
        "first_pairs": first_pairs,
        "blocks": blocks,
        "values": values.values.take(arrow_of(distinct % stride)),
        "columns": columns,
        "words": words,
        "ids": ids[order],
        **fingerprint_fields(np.concatenate([record.fingerprints for record in records])[order]),
    }


def fingerprint_fields(fingerprints: NDArray[np.uint64]) -> dict[str, Any]:
    return {"fingerprints": fingerprints} | ({_STRONG: _NO_ROWS} if are_strong(fingerprints).any() else {})
