"""Numbering distinct keys, and the hash by which `limit_ratio` samples series."""

import numpy as np

from promlake.common.jit import I64, U8, I32x2D, MutI32, MutI64, MutU64, brief_kernel, helper, kernel

from .integers import signed

# The primes of XXH64.
_P1 = np.uint64(0x9E3779B185EBCA87)
_P2 = np.uint64(0xC2B2AE3D27D4EB4F)
_P3 = np.uint64(0x165667B19E3779F9)
_P4 = np.uint64(0x85EBCA77C2B2AE63)
_P5 = np.uint64(0x27D4EB2F165667C5)


@helper
def _avalanche(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(33))) * _P2
    bits = (bits ^ (bits >> np.uint64(29))) * _P3
    return bits ^ (bits >> np.uint64(32))


@kernel
def number_keys(
    keys: I64,
    are_small: bool,
    table: MutI32,
    numbers: MutI64,
    firsts: MutI64,
    first: int,
    end: int,
    count: int,
) -> int:
    """Go on numbering keys as they first appear, noting where that is. Returns the new `count`.

    `table` is zeroed scratch. Small keys index it directly; else its length is a power of two above theirs.
    """
    mask = np.uint64(len(table) - 1)
    for i in range(first, end):
        slot = np.uint64(keys[i])
        if not are_small:
            slot = _avalanche(slot) & mask
            while table[slot] and keys[firsts[table[slot] - 1]] != keys[i]:
                slot = (slot + np.uint64(1)) & mask
        if not table[slot]:
            firsts[count] = i
            count += 1
            table[slot] = count
        numbers[i] = table[slot] - 1
    return count


@brief_kernel
def number_columns(codes: I32x2D, table: MutI32, numbers: MutI64, firsts: MutI64) -> int:
    """Likewise for the columns of a small matrix, all at once."""
    mask, count = np.uint64(len(table) - 1), 0
    for i in range(len(numbers)):
        slot = np.uint64(0)
        for row in range(len(codes)):
            slot = slot * _P1 + np.uint64(codes[row, i])
        slot, row = _avalanche(slot) & mask, 0
        while table[slot] and row < len(codes):
            if codes[row, firsts[table[slot] - 1]] == codes[row, i]:
                row += 1
            else:
                slot, row = (slot + np.uint64(1)) & mask, 0
        if not table[slot]:
            firsts[count] = i
            count += 1
            table[slot] = count
        numbers[i] = table[slot] - 1
    return count


@helper
def _rotate(bits: np.uint64, by: int) -> np.uint64:
    return (bits << np.uint64(by)) | (bits >> np.uint64(64 - by))


@helper
def _little_endian(data: U8, start: int, size: int) -> np.uint64:
    bits = np.uint64(0)
    for k in range(size):
        bits |= np.uint64(data[start + k]) << np.uint64(8 * k)
    return bits


@helper
def _mix(lane: np.uint64, word: np.uint64) -> np.uint64:
    return _rotate(lane + word * _P2, signed(31)) * _P1


@kernel
def xxh64(offsets: I64, data: U8, lanes: MutU64, out: MutU64) -> None:
    """Of each run of bytes, with seed 0. `lanes` is scratch for four words."""
    zero, word_size = np.uint64(0), signed(8)
    for i in range(len(out)):
        at, end = offsets[i], offsets[i + 1]
        bits = _P5
        if end - at >= 32:
            lanes[0], lanes[1], lanes[2], lanes[3] = _P1 + _P2, _P2, zero, zero - _P1
            for k in range((end - at) // 32 * 4):
                lanes[k & 3] = _mix(lanes[k & 3], _little_endian(data, at, word_size))
                at += 8
            bits = zero
            for k, by in enumerate((1, 7, 12, 18)):
                bits += _rotate(lanes[k], by)
            for k in range(4):
                bits = (bits ^ _mix(zero, lanes[k])) * _P1 + _P4
        bits += np.uint64(end - offsets[i])
        while at < end:
            size = 8 if end - at >= 8 else 4 if end - at >= 4 else 1
            word = _little_endian(data, at, size)
            if size == 8:
                bits = _rotate(bits ^ _mix(zero, word), signed(27)) * _P1 + _P4
            elif size == 4:
                bits = _rotate(bits ^ word * _P1, signed(23)) * _P2 + _P3
            else:
                bits = _rotate(bits ^ word * _P5, signed(11)) * _P1
            at += size
        out[i] = _avalanche(bits)
