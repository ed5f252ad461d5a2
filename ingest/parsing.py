"""The kernel that reads a remote-write message of either version into arrays, in one pass.

Series of one request share most of their labels. So each distinct label becomes a numbered pair, which is
copied, checked and hashed once; after that, the label costs one look-up and one comparison.
Histograms and exemplars are only located here, so that they cost floats nothing.
"""

import numpy as np

from promlake.common.jit import (
    U8,
    U64,
    MutI32,
    MutI32x2D,
    MutI64,
    MutI64x2D,
    MutU8,
    MutU64x2D,
    helper,
    kernel,
)
from promlake.common.words import (
    PADDING_BYTES,
    as_int,
    borrowed,
    copy_bytes,
    leading_word,
    same_bytes,
    word_at,
)
from promlake.model.fingerprint import SEPARATOR, murmur3

from .problems import (
    BAD_REFERENCE,
    DUPLICATE_LABEL,
    EMPTY_LABEL_NAME,
    EXPANDS_TOO_FAR,
    INVALID_UTF8,
    LABEL_TOO_LONG,
    MALFORMED,
    NO_METRIC_NAME,
    OTHER_VERSION,
    TOO_MANY_LABELS,
)
from .wire import BAD_TAG, BYTES, FIXED64, VARINT, count_characters, read_field, read_label, read_varint

# What the kernel fills. It reports how much of each it used, or returns FULL plus the one that ran out.
SYMBOLS, SERIES, LABELS, PAIRS, TEXT, SAMPLES, EXTRAS, METADATA = range(8)
FULL = 100

# A pair's columns. Its key is the start and length of its 1.0 message, or its two 2.0 references.
# In the text it is its name, the separator and its value.
_KEY_A, _KEY_B, TEXT_START, NAME_LENGTH, VALUE_LENGTH, _NAME_SLOT, _PROBLEM, _ROLE = range(8)
PAIR_COLUMNS = 8
_ORDINARY, _METRIC_NAME, _DESCRIBED_METRIC_NAME = range(3)

# An extra is a histogram or an exemplar: its kind, its series, and where its message starts and ends.
EXTRA_COLUMNS = 4
HISTOGRAM, EXEMPLAR = range(2)
# Metadata not seen lately: its digest, the type, then the start and length of the name, help and unit.
METADATA_COLUMNS = 8

# The look-up tables hold hints, which are verified: they need no clearing, and a collision only costs time.
SLOTS = 1 << 14
_SLOT_SHIFT = np.uint64(64 - 14)
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_HIGH_BITS = np.uint64(0x8080808080808080)
_METRIC_NAME_WORD = np.uint64(int.from_bytes(b"__name__", "little"))
# About what a label costs in 1.0 beside its text.
_LABEL_OVERHEAD_BYTES = 6


@kernel
def parse_message(
    data: U8,
    is_v2: bool,
    max_labels: int,
    max_label_bytes: int,
    max_expanded_bytes: int,
    pair_hints: MutI32,
    name_hints: MutI32,
    known_metadata: U64,
    symbols: MutI32x2D,
    fingerprints: MutU64x2D,
    problems: MutU8,
    label_ends: MutI64,
    labels: MutI32,
    pairs: MutI32x2D,
    hashes: MutU64x2D,
    text: MutU8,
    sample_series: MutI32,
    sample_times: MutI64,
    sample_bits: MutI64,
    extras: MutI32x2D,
    metadata: MutI64x2D,
    used: MutI64,
) -> tuple[int, int]:
    """Returns the request's problem, if any, and how many series have one of their own in `problems`."""
    data, text, pairs, hashes = borrowed(data), borrowed(text), borrowed(pairs), borrowed(hashes)
    labels, metadata, known_metadata = borrowed(labels), borrowed(metadata), borrowed(known_metadata)
    size = len(data) - PADDING_BYTES
    symbol_count = _list_symbols(data, size, symbols) if is_v2 else 0
    if symbol_count < 0:
        return FULL + SYMBOLS, 0
    series_field, histogram_field = (5, 3) if is_v2 else (1, 4)
    series = label_count = pair_count = text_length = sample_count = extra_count = metadata_count = 0
    expanded_bytes = invalid_series = position = 0
    while position < size:
        tag, cursor, position = read_field(data, position, size)
        if tag != series_field << 3 | BYTES:
            if tag == BAD_TAG or tag >> 3 == series_field:
                return MALFORMED, 0
            if tag == (6 - series_field) << 3 | BYTES:
                return OTHER_VERSION, 0
            if tag == 3 << 3 | BYTES and not is_v2:
                if metadata_count == len(metadata):
                    return FULL + METADATA, 0
                if not _read_metadata(data, cursor, position, metadata, metadata_count):
                    return MALFORMED, 0
                metadata_count += _is_news(data, metadata, metadata_count, known_metadata)
            continue
        if series == len(problems):
            return FULL + SERIES, 0

        first_label, problem, metric_pair, name_reference = label_count, 0, -1, -1
        sum_1 = sum_2 = np.uint64(0)
        metric_type = help_reference = unit_reference = 0
        while cursor < position:
            tag, start, cursor = read_field(data, cursor, position)
            if tag == 1 << 3 | BYTES or (is_v2 and tag == 1 << 3 | VARINT):
                # One label in 1.0; any number of references in 2.0.
                while start < cursor:
                    if is_v2:
                        key_b, start = read_varint(data, start, cursor)
                        if start > cursor:
                            return MALFORMED, 0
                        if not 0 <= key_b < symbol_count:
                            problem = BAD_REFERENCE
                            continue
                        if name_reference < 0:
                            name_reference = key_b
                            continue
                        key_a, name_reference = name_reference, -1
                        slot = _slot_of(np.uint64(key_a << 32 | key_b))
                        pair = np.uint64(pair_hints[slot])
                        is_known = (
                            as_int(pair) < pair_count
                            and pairs[pair, _KEY_A] == key_a
                            and pairs[pair, _KEY_B] == key_b
                        )
                    else:
                        key_a, key_b, start = start, cursor - start, cursor
                        slot = _slot_of(_sketch(data, key_a, key_b))
                        pair = np.uint64(pair_hints[slot])
                        is_known = (
                            as_int(pair) < pair_count
                            and pairs[pair, _KEY_B] == key_b
                            and same_bytes(data, key_a, data, as_int(pairs[pair, _KEY_A]), key_b)
                        )
                    if not is_known:
                        if is_v2:
                            name, name_length = as_int(symbols[key_a, 0]), as_int(symbols[key_a, 1])
                            value, value_length = as_int(symbols[key_b, 0]), as_int(symbols[key_b, 1])
                        else:
                            name, name_length, value, value_length = read_label(data, key_a, cursor)
                            if name < 0:
                                return MALFORMED, 0
                        if value_length == 0:
                            continue
                        if pair_count == len(pairs):
                            return FULL + PAIRS, 0
                        if text_length + name_length + 1 + value_length + PADDING_BYTES > len(text):
                            return FULL + TEXT, 0
                        pair = np.uint64(pair_count)
                        pair_hints[slot] = pair_count
                        pair_count += 1
                        pairs[pair, _KEY_A], pairs[pair, _KEY_B] = key_a, key_b
                        pairs[pair, TEXT_START] = text_length
                        pairs[pair, NAME_LENGTH], pairs[pair, VALUE_LENGTH] = name_length, value_length
                        _add_pair(data, name, value, max_label_bytes, pair, pairs, hashes, text)
                        text_length += name_length + 1 + value_length

                    expanded_bytes += pairs[pair, NAME_LENGTH] + pairs[pair, VALUE_LENGTH]
                    expanded_bytes += _LABEL_OVERHEAD_BYTES
                    if expanded_bytes > max_expanded_bytes:
                        return EXPANDS_TOO_FAR, 0
                    if label_count - first_label == max_labels:
                        problem = TOO_MANY_LABELS
                        if pairs[pair, _ROLE] != _ORDINARY:  # The error should still name the metric.
                            labels[first_label] = pair
                        continue
                    if label_count == len(labels):
                        return FULL + LABELS, 0
                    name_slot = np.uint64(pairs[pair, _NAME_SLOT])
                    if name_hints[name_slot] == series and _repeats_name(
                        pair, labels, first_label, label_count, pairs, text
                    ):
                        problem = DUPLICATE_LABEL
                    name_hints[name_slot] = series
                    if pairs[pair, _PROBLEM]:
                        problem = pairs[pair, _PROBLEM]
                    if pairs[pair, _ROLE] != _ORDINARY:
                        metric_pair = as_int(pair)
                    labels[np.uint64(label_count)] = pair
                    label_count += 1
                    sum_1 += hashes[pair, 0]
                    sum_2 += hashes[pair, 1]
            elif tag == 2 << 3 | BYTES:
                if sample_count == len(sample_series):
                    return FULL + SAMPLES, 0
                bits = time_ms = 0
                # Every sender writes the value and then the time; the loop is for any other layout.
                if start + 9 <= cursor and data[start] == 1 << 3 | FIXED64:
                    bits, start = as_int(word_at(data, start + 1)), start + 9
                if start < cursor and data[start] == 2 << 3 | VARINT:
                    time_ms, start = read_varint(data, start + 1, cursor)
                    if start > cursor:
                        return MALFORMED, 0
                while start < cursor:
                    tag, content, start = read_field(data, start, cursor)
                    if tag == 1 << 3 | FIXED64:
                        bits = as_int(word_at(data, content))
                    elif tag == 2 << 3 | VARINT:
                        time_ms = read_varint(data, content, start)[0]
                    elif tag >> 3 <= 2:
                        return MALFORMED, 0
                sample_series[sample_count] = series
                sample_times[sample_count], sample_bits[sample_count] = time_ms, bits
                sample_count += 1
            elif tag == 3 << 3 | BYTES or tag == 4 << 3 | BYTES:
                if extra_count == len(extras):
                    return FULL + EXTRAS, 0
                extras[extra_count, 0] = HISTOGRAM if tag >> 3 == histogram_field else EXEMPLAR
                extras[extra_count, 1], extras[extra_count, 2], extras[extra_count, 3] = series, start, cursor
                extra_count += 1
            elif is_v2 and tag == 5 << 3 | BYTES:
                while start < cursor:
                    tag, content, start = read_field(data, start, cursor)
                    if tag == BAD_TAG:
                        return MALFORMED, 0
                    number = read_varint(data, content, start)[0]
                    metric_type = number if tag == 1 << 3 | VARINT else metric_type
                    help_reference = number if tag == 3 << 3 | VARINT else help_reference
                    unit_reference = number if tag == 4 << 3 | VARINT else unit_reference
            elif tag >> 3 <= 4:
                return MALFORMED, 0

        if name_reference >= 0:
            problem = BAD_REFERENCE
        elif metric_pair < 0 and not problem:
            problem = NO_METRIC_NAME
        if metric_type | help_reference | unit_reference and not problem:
            if not (0 <= help_reference < symbol_count and 0 <= unit_reference < symbol_count):
                problem = BAD_REFERENCE
            elif pairs[metric_pair, _ROLE] == _METRIC_NAME:
                pairs[metric_pair, _ROLE] = _DESCRIBED_METRIC_NAME
                if metadata_count == len(metadata):
                    return FULL + METADATA, 0
                metadata[metadata_count, 1] = metric_type
                for half in range(2):
                    metadata[metadata_count, 2 + half] = symbols[pairs[metric_pair, _KEY_B], half]
                    metadata[metadata_count, 4 + half] = symbols[help_reference, half]
                    metadata[metadata_count, 6 + half] = symbols[unit_reference, half]
                expanded_bytes += symbols[help_reference, 1] + symbols[unit_reference, 1]
                metadata_count += _is_news(data, metadata, metadata_count, known_metadata)
        fingerprints[series, 0], fingerprints[series, 1] = sum_1, sum_2
        problems[series] = problem
        invalid_series += problem != 0
        series += 1
        label_ends[series] = label_count

    label_ends[0] = 0
    used[SYMBOLS], used[SERIES], used[LABELS], used[PAIRS] = symbol_count, series, label_count, pair_count
    used[TEXT], used[SAMPLES], used[EXTRAS] = text_length, sample_count, extra_count
    used[METADATA] = metadata_count
    return 0, invalid_series


@helper
def _list_symbols(data: U8, size: int, symbols: MutI32x2D) -> int:
    """Notes each symbol's start and length, and counts them; -1 if there is no room. They may come last."""
    count = position = 0
    while position < size:
        tag, start, position = read_field(data, position, size)
        if tag == 4 << 3 | BYTES:
            if count == len(symbols):
                return -1
            symbols[count, 0], symbols[count, 1] = start, position - start
            count += 1
    return count


@helper
def _sketch(data: U8, start: int, length: int) -> np.uint64:
    """A cheap digest of the first, middle and last eight bytes."""
    if length <= 8:
        return leading_word(data, start, length)
    last = word_at(data, start + length - 8)
    middle = word_at(data, start + ((length - 8) >> 1))
    return (word_at(data, start) * _MIXER + middle) * _MIXER + (last ^ (last >> np.uint64(32)))


@helper
def _slot_of(key: np.uint64) -> np.uint64:
    return (key * _MIXER) >> _SLOT_SHIFT


@helper
def _add_pair(
    data: U8,
    name: int,
    value: int,
    max_label_bytes: int,
    pair: np.uint64,
    pairs: MutI32x2D,
    hashes: MutU64x2D,
    text: MutU8,
) -> None:
    """Copies, checks and hashes a pair whose place in the text and whose lengths are set."""
    start = as_int(pairs[pair, TEXT_START])
    name_length, value_length = as_int(pairs[pair, NAME_LENGTH]), as_int(pairs[pair, VALUE_LENGTH])
    copy_bytes(data, name, name_length, text, start)
    text[start + name_length] = SEPARATOR
    copy_bytes(data, value, value_length, text, start + name_length + 1)
    hashes[pair, 0], hashes[pair, 1] = murmur3(text, start, name_length + 1 + value_length)
    pairs[pair, _NAME_SLOT] = _slot_of(_sketch(data, name, name_length))
    is_metric_name = name_length == 8 and word_at(data, name) == _METRIC_NAME_WORD
    pairs[pair, _ROLE] = _METRIC_NAME if is_metric_name else _ORDINARY
    problem = 0
    if name_length > max_label_bytes or value_length > max_label_bytes:
        problem = LABEL_TOO_LONG
    elif name_length == 0:
        problem = EMPTY_LABEL_NAME
    elif not (_is_utf8(data, name, name_length) and _is_utf8(data, value, value_length)):
        problem = INVALID_UTF8
    pairs[pair, _PROBLEM] = problem


@helper
def _is_utf8(data: U8, start: int, length: int) -> bool:
    done = 0
    while done < length:
        if leading_word(data, start + done, length - done) & _HIGH_BITS:
            return count_characters(data, start + done, start + length) >= 0
        done += 8
    return True


@helper
def _repeats_name(pair: np.uint64, labels: MutI32, first: int, end: int, pairs: MutI32x2D, text: U8) -> bool:
    start, length = as_int(pairs[pair, TEXT_START]), as_int(pairs[pair, NAME_LENGTH])
    while first < end:
        other = labels[first]
        if pairs[other, NAME_LENGTH] == length and same_bytes(
            text, start, text, as_int(pairs[other, TEXT_START]), length
        ):
            return True
        first += 1
    return False


@helper
def _read_metadata(data: U8, position: int, end: int, metadata: MutI64x2D, row: int) -> bool:
    """Reads a 1.0 entry. False if it is malformed."""
    for column in range(METADATA_COLUMNS):
        metadata[row, column] = 0
    while position < end:
        tag, start, position = read_field(data, position, end)
        field = tag >> 3
        if tag == BAD_TAG:
            return False
        if tag == 1 << 3 | VARINT:
            metadata[row, 1] = read_varint(data, start, position)[0]
        elif tag & 7 == BYTES and 2 <= field <= 5 and field != 3:
            column = 2 if field == 2 else 2 * field - 4
            metadata[row, column], metadata[row, column + 1] = start, position - start
    return True


@helper
def _is_news(data: U8, metadata: MutI64x2D, row: int, known_metadata: U64) -> bool:
    digest = np.uint64(metadata[row, 1])
    for column in range(2, METADATA_COLUMNS, 2):
        digest = digest * _MIXER + murmur3(data, metadata[row, column], metadata[row, column + 1])[0]
    metadata[row, 0] = digest
    return known_metadata[digest % np.uint64(len(known_metadata))] != digest
