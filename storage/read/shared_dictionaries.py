"""One dictionary for a label across many segments, kept from one fleet-wide query to the next.

Sorting the values of 60,000 GPUs takes longer than reading their samples. Selections that share a dictionary
are also joined without comparing a string.
"""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.cache import Cache
from promlake.model.labels import ONLY_EMPTY, LabelColumn
from promlake.model.labels.column import text_size
from promlake.storage.index.segment import Segment

Match = tuple[Segment, NDArray[np.int64]]

LEAST_ROWS = 4096
# With larger dictionaries, uniting just the values in use is quicker.
_MOST_VALUES_A_ROW = 4


class SharedDictionary(NamedTuple):
    """`codes` translates each segment's own. It never changes."""

    values: pa.StringArray
    codes: WeakKeyDictionary[Segment, NDArray[np.int32]]

    @property
    def size_bytes(self) -> int:
        return text_size(self.values) + sum(codes.nbytes for codes in self.codes.values())

    def extended(self, added: dict[Segment, pa.StringArray]) -> "SharedDictionary":
        dictionaries = [self.values, *added.values()]
        with work.holding(4 * sum(map(text_size, dictionaries))):
            columns = [LabelColumn(np.arange(len(values), dtype=np.int32), values) for values in dictionaries]
            united = LabelColumn.within_largest(columns) or LabelColumn.concatenate(columns)
        moved, *parts = np.split(united.codes, np.cumsum([len(values) for values in dictionaries[:-1]]))
        is_same = len(united.values) == len(self.values)
        codes = {segment: old if is_same else moved[old] for segment, old in self.codes.items()}
        codes.update(zip(added, map(np.copy, parts), strict=True))
        # A copy, since it may be a segment's own, which would keep that file alive.
        values = self.values if is_same else pa.concat_arrays([united.values])
        return SharedDictionary(values, WeakKeyDictionary(codes))


def shared_column(cache: Cache[SharedDictionary], sources: Sequence[Match], name: str) -> LabelColumn | None:
    """Of the sources' rows, end to end. None if they use too few of the label's values."""
    most_values = _MOST_VALUES_A_ROW * sum(len(rows) for _, rows in sources)
    if sum(segment.count_values(name) for segment, _ in sources) > most_values:
        return None
    key = name, sources[0][0].day
    shared = cache.get(key)
    if shared is None or len(shared.values) > most_values:
        shared = SharedDictionary(ONLY_EMPTY, WeakKeyDictionary())
    if added := {segment: segment.values(name) for segment, _ in sources if segment not in shared.codes}:
        work.checkpoint()
        shared = shared.extended(added)
        work.reserve(size_bytes := shared.size_bytes)
        cache.put(key, shared, size_bytes)
    codes = [shared.codes[segment].take(segment.codes(name, rows)) for segment, rows in sources]
    return LabelColumn(np.concatenate(codes), shared.values)
