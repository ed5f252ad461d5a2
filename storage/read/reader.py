"""What a request reads through: series and label lookups, and selections to read rows from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.model.batch import MetricMetadata
from promlake.model.matchers import Selector
from promlake.storage.head.changes import Changes
from promlake.storage.index.cardinality import SeriesCounts

from .selection import Selection


class DaySeries(NamedTuple):
    """`ids` has each series' id on that date. With `has_deletes`, some may have no rows left."""

    selection: Selection
    ids: NDArray[np.int64]
    has_deletes: bool


class Reader(ABC):
    """Sees all that was acknowledged before it opened, and at least `change_count` of its `changes`.

    `selectors` is a union, and no selectors means every series. Time ranges include both ends, and lookups
    honour them to the hour.
    """

    change_count: int
    # The only series that it has. Whoever adds series to its selections must keep to them too.
    within: Sequence[Selector] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    @property
    @abstractmethod
    def changes(self) -> Changes: ...

    @property
    @abstractmethod
    def warnings(self) -> list[str]:
        """What may be missing from the ranges read so far."""

    @abstractmethod
    def without_warnings(self) -> AbstractContextManager[None]:
        """For lookups that add no rows to the answer. No other thread may read meanwhile."""

    def accept_partial(self) -> None:  # noqa: B027
        """From now on an unreachable writer is only a warning, whatever the settings say."""

    def will_repeat(self) -> None:  # noqa: B027
        """Later readers will be asked for the same selectors, however few series those find."""

    def finish_selecting(self) -> None:  # noqa: B027
        """It may now let go of the rows of other series. A later `select` may then raise `work.ViewLost`."""

    def will_show_costs(self) -> None:  # noqa: B027
        """Its client will see the estimates of later selections, or figures that follow from them."""

    def absent_writers(self, start_ms: int, end_ms: int) -> frozenset[str]:
        """Those that could not be asked, and may have more for this range."""
        return frozenset()

    @abstractmethod
    def metadata(self) -> Mapping[str, MetricMetadata]: ...

    @abstractmethod
    def select(
        self, selectors: Sequence[Selector], start_ms: int, end_ms: int, limit: int | None = None
    ) -> Selection: ...

    @abstractmethod
    def days(self, start_ms: int, end_ms: int) -> list[int]:
        """Those that the range touches and that may have series, in order. They count from the epoch."""

    @abstractmethod
    def select_in_day(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> DaySeries:
        """For a range within one day."""

    @abstractmethod
    def count_series(
        self, selectors: Sequence[Selector], start_ms: int, end_ms: int, stop_after: int | None = None
    ) -> int:
        """In bounded memory. It may stop, and so fall short, once past `stop_after`."""

    @abstractmethod
    def count_index_rows(self, start_ms: int, end_ms: int) -> int:
        """Each series once for each day that the range touches: what a lookup without selectors visits."""

    @abstractmethod
    def label_names(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> list[str]: ...

    @abstractmethod
    def label_values(
        self, name: str, selectors: Sequence[Selector], start_ms: int, end_ms: int
    ) -> pa.StringArray: ...

    @abstractmethod
    def cardinality(self, start_ms: int, end_ms: int, selectors: Sequence[Selector] = ()) -> SeriesCounts: ...


class Readable(Protocol):
    """A store, or a query node's view of a bucket."""

    @property
    def change_count(self) -> int:
        """Rises before any write or delete is acknowledged. It never blocks."""

    def reader(self, checkpoint: Callable[[], None] = ...) -> Reader:
        """`checkpoint` is called often, never under a lock, and may raise to stop the work."""
