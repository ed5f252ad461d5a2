"""What query nodes and writers send each other: a frame whose body is named arrays, as an Arrow stream."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common import framing
from promlake.common.arrays import arrow_of, numpy_of
from promlake.common.errors import BadInputError
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS
from promlake.model.keys import Keys
from promlake.model.labels import LabelColumn
from promlake.model.matchers import Selector
from promlake.storage.catalog.tombstones import selectors_of

PATH_PREFIX = "/api/v1/writer/"
# The kind of every frame. Raise its number when a call or an answer changes: a server takes no other.
PROTOCOL = "promlake-writer/2"
MEDIA_TYPE = "application/octet-stream"
SAME_RELEASE = "writers and query nodes must run the same release of promlake"
# What taking a message apart raises, if its fields are not the ones expected.
MALFORMED = (LookupError, ValueError, TypeError, AttributeError, OverflowError)


class Message(NamedTuple):
    header: Mapping[str, Any]
    arrays: Mapping[str, Any] = {}

    def encode(self) -> bytes:
        columns = {}
        for name, values in self.arrays.items():
            if isinstance(values, np.ndarray):
                values = arrow_of(values.ravel())
            columns[name] = pa.LargeListArray.from_arrays(arrow_of(np.array([0, len(values)])), values)
        batch = pa.RecordBatch.from_pydict(columns)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as stream:
            stream.write_batch(batch)
        return framing.encode(framing.Frame(PROTOCOL, dict(self.header), sink.getvalue()))

    @classmethod
    def decode(cls, content: bytes) -> Self:
        try:
            protocol, header, body = framing.decode(content)
            if protocol != PROTOCOL:
                raise ValueError(f"it is {protocol[:50]!r}, not {PROTOCOL!r}")
            batch = pa.ipc.open_stream(body).read_next_batch()
            batch.validate(full=True)
            return cls({**header}, {name: batch[name].values for name in batch.schema.names})
        except (pa.ArrowException, OSError, StopIteration, *MALFORMED) as error:
            raise BadInputError(
                f"the body is not a message between promlake servers ({error}); {SAME_RELEASE}"
            ) from None

    def selectors(self) -> list[Selector]:
        entries = self.header.get("selectors", [])
        if not all(isinstance(text, str) for selector in entries for matcher in selector for text in matcher):
            raise BadInputError("a matcher is three strings: a name, an operator and a value")
        return selectors_of(entries)

    def span_ms(self) -> tuple[int, int]:
        start_ms, end_ms = (min(max(int(ms), MIN_TIME_MS), MAX_TIME_MS) for ms in self.header["span_ms"])
        return start_ms, end_ms

    def numbers(self, name: str, dtype: Any) -> NDArray[Any]:
        values = self.arrays[name]
        if values.type != pa.from_numpy_dtype(dtype) or values.null_count:
            raise BadInputError(f"{name} must be an array of {np.dtype(dtype)}")
        return numpy_of(values, dtype) if len(values) else np.empty(0, dtype)

    def series_keys(self) -> Keys:
        codes, ids = self.numbers("metric_codes", np.int32), self.numbers("ids", np.int64)
        names = self.arrays["metric_names"]
        is_named = names.type == pa.string() and not names.null_count and len(codes) == len(ids)
        if not is_named or (len(codes) and not 0 <= codes.min() <= codes.max() < len(names)):
            raise BadInputError("each key needs a metric's name and an id")
        steps, is_not_later = np.diff(codes), ids[1:] <= ids[:-1]
        are_names_sorted = pc.all(pc.less(names[:-1], names[1:]), min_count=0).as_py()
        if not are_names_sorted or ((steps < 0) | ((steps == 0) & is_not_later)).any():
            raise BadInputError("keys must be sorted, without repeats")
        return Keys(LabelColumn(codes, names), ids)


def key_arrays(keys: Keys) -> dict[str, Any]:
    metrics = keys.metrics.compact()
    return {"metric_codes": metrics.codes, "metric_names": metrics.values, "ids": keys.ids}
