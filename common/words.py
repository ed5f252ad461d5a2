"""Eight bytes at a time, at any position of a byte array, for kernels that hash, compare or copy text."""

import sys
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from .jit import U8, Int, MutU8, helper

assert sys.byteorder == "little", "promlake's kernels and stored formats need a little-endian processor"

# These helpers touch whole words, so an array needs this many spare bytes after its last useful one.
PADDING_BYTES = 16

# In a kernel, `int` leaves a 32-bit or unsigned number as it is, and a helper is compiled for each width.
as_int = cast(Callable[[Any], int], np.int64)


def _word_pointer(context: Any, builder: Any, array_type: Any, array: Any, position: Any) -> Any:
    fields = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        for index in (position, builder.add(position, position.type(7))):
            cgutils.do_boundscheck(context, builder, index, fields.nitems)
    return builder.bitcast(builder.gep(fields.data, [position]), ir.IntType(64).as_pointer())


@intrinsic
def _load(_typing_context: Any, data: Any, position: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_word_pointer(context, builder, signature.args[0], *arguments), align=1)

    return numba.uint64(data, numba.int64), generate


@intrinsic
def _store(_typing_context: Any, data: Any, position: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(
            arguments[2], _word_pointer(context, builder, signature.args[0], *arguments[:2]), align=1
        )
        return context.get_dummy_value()

    return numba.void(data, numba.int64, numba.uint64), generate


@intrinsic
def borrowed(_typing_context: Any, array: Any) -> Any:
    """A kernel's argument without its reference count, which calls to helpers would update atomically."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields = context.make_array(signature.args[0])(context, builder, arguments[0])
        fields.meminfo = cgutils.get_null_value(fields.meminfo.type)
        return fields._getvalue()

    return array(array), generate


@helper
def word_at(data: U8, position: int) -> np.uint64:
    return _load(data, position)


@helper
def put_word(data: MutU8, position: int, word: np.uint64) -> None:
    _store(data, position, word)


@helper
def leading_word(data: U8, position: int, length: int) -> np.uint64:
    """The word at `position`, with zeros after its first `length` bytes. `length` is not negative."""
    word = _load(data, position)
    return word if length >= 8 else word & ((np.uint64(1) << np.uint64(8 * length)) - np.uint64(1))


@helper
def same_bytes(a: U8, a_start: int, b: U8, b_start: int, length: int) -> bool:
    difference = np.uint64(0)
    done = 0
    while length - done > 8:
        difference |= _load(a, a_start + done) ^ _load(b, b_start + done)
        done += 8
        if difference:
            return False
    return leading_word(a, a_start + done, length - done) == leading_word(b, b_start + done, length - done)


@helper
def copy_bytes(source: U8, start: int, length: int, target: MutU8, position: Int) -> None:
    """May also overwrite the seven bytes that follow the copy."""
    done = 0
    while done < length:
        _store(target, position + done, _load(source, start + done))
        done += 8
