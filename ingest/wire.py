"""Protobuf's wire format, for kernels. The bytes are untrusted, and padded as common/words.py requires."""

import numpy as np

from promlake.common.jit import U8, helper
from promlake.common.words import as_int, word_at

# A tag is a field's number times eight, plus one of these.
VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
BAD_TAG = -1


@helper
def read_varint(data: U8, position: int, end: int) -> tuple[int, int]:
    """The number and the position after it, which is past `end` if the number is cut off or too long."""
    number = shift = 0
    while position < end and shift < 70:
        byte = as_int(data[np.uint64(position)])
        number |= (byte & 0x7F) << shift
        position += 1
        if byte < 0x80:
            return number, position
        shift += 7
    return 0, end + 1


@helper
def read_field(data: U8, position: int, end: int) -> tuple[int, int, int]:
    """A field's tag, and where its content starts and ends. BAD_TAG if it does not fit before `end`.

    A number's content is its encoding, so a packed list and a single element read alike.
    """
    head = as_int(word_at(data, position))
    stop = position + 2 + ((head >> 8) & 0x7F)
    if head & 0x8087 == BYTES and head & 0x78 and stop <= end:
        return head & 0x7F, position + 2, stop
    return _read_any_field(data, position, end)


@helper
def _read_any_field(data: U8, position: int, end: int) -> tuple[int, int, int]:
    tag, start = read_varint(data, position, end)
    kind, stop = tag & 7, end + 1
    if kind == FIXED64:
        stop = start + 8
    elif kind == FIXED32:
        stop = start + 4
    elif kind == VARINT:
        stop = read_varint(data, start, end)[1]
    elif kind == BYTES:
        length, start = read_varint(data, start, end)
        if 0 <= length <= end:
            stop = start + length
    if stop > end or not 8 <= tag < 1 << 32:
        return BAD_TAG, end, end
    return tag, start, stop


@helper
def unzigzag(number: int) -> int:
    return as_int(np.uint64(number) >> np.uint64(1)) ^ -(number & 1)


@helper
def read_label(data: U8, position: int, end: int) -> tuple[int, int, int, int]:
    """The start and length of a 1.0 label's name, then of its value. The first is -1 if it is malformed."""
    name = value = position
    name_length = value_length = 0
    while position < end:
        tag, start, position = read_field(data, position, end)
        if tag == 1 << 3 | BYTES:
            name, name_length = start, position - start
        elif tag == 2 << 3 | BYTES:
            value, value_length = start, position - start
        elif tag >> 3 <= 2:
            name = -1
            break
    return name, name_length, value, value_length


@helper
def count_characters(data: U8, position: int, end: int) -> int:
    """How many characters these bytes spell, or -1 if they are not UTF-8."""
    count = 0
    while position < end:
        lead = data[np.uint64(position)]
        position += 1
        count += 1
        if lead < 0x80:
            continue
        following = 1 if lead < 0xE0 else 2 if lead < 0xF0 else 3
        if lead < 0xC2 or lead > 0xF4 or position + following > end:
            return -1
        # The second byte's range shuts out overlong forms, surrogates and code points past U+10FFFF.
        low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
        high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
        while following:
            if not low <= data[np.uint64(position)] <= high:
                return -1
            low, high = 0x80, 0xBF
            position += 1
            following -= 1
    return count
