"""Named arrays as bytes, read back without copying. Log records and index files both use this."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from .arrays import string_buffers, strings_of

_ALIGNMENT = 8


def pack(fields: Mapping[str, NDArray[Any] | pa.StringArray]) -> list[bytes | memoryview]:
    """The length of a JSON list of (name, type, shape), that list, then each array, all padded to 8 bytes."""
    arrays = {}
    for name, field in fields.items():
        if isinstance(field, np.ndarray):
            arrays[name] = np.ascontiguousarray(field)
        else:
            offsets, data = string_buffers(field)
            arrays[name + ".offsets"] = offsets - offsets[0]
            arrays[name + ".text"] = data[offsets[0] : offsets[-1]]
    listing = orjson.dumps([(name, array.dtype.str, array.shape) for name, array in arrays.items()])
    listing += b" " * (-len(listing) % _ALIGNMENT)
    pieces: list[bytes | memoryview] = [len(listing).to_bytes(_ALIGNMENT, "little") + listing]
    for array in arrays.values():
        pieces.append(array.data.cast("B") if array.size else b"")
        if padding := -array.nbytes % _ALIGNMENT:
            pieces.append(bytes(padding))
    return pieces


def unpack(packed: bytes | memoryview) -> dict[str, Any]:
    position = _ALIGNMENT + int.from_bytes(packed[:_ALIGNMENT], "little")
    fields: dict[str, Any] = {}
    for name, dtype, shape in orjson.loads(packed[_ALIGNMENT:position]):
        array = np.ndarray(shape, dtype, packed, position)
        position += array.nbytes + -array.nbytes % _ALIGNMENT
        if name.endswith(".text"):
            name = name.removesuffix(".text")
            fields[name] = strings_of(fields.pop(name + ".offsets"), array)
        else:
            fields[name] = array
    return fields
