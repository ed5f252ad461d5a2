"""Compiled kernels: one signature each, read from the annotations, and cached on disk.

A single signature means that nothing is compiled while serving. The plain array aliases accept
read-only arrays (Arrow buffers, mapped files); the `Mut` ones are for arrays that a kernel writes.
All are C-contiguous.
"""

import functools
import hashlib
import inspect
import operator
import os
import stat
import tempfile
import threading
import typing
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, TypeVar, cast

import numba
import numba.extending
import numpy as np
from numpy.typing import NDArray

from . import work


def _array(dtype: str, dimensions: int = 1, *, writable: bool = False) -> Any:
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C", readonly=not writable)


Bools = Annotated[NDArray[np.bool_], _array("bool")]
U8 = Annotated[NDArray[np.uint8], _array("uint8")]
I8 = Annotated[NDArray[np.int8], _array("int8")]
I32 = Annotated[NDArray[np.int32], _array("int32")]
U32 = Annotated[NDArray[np.uint32], _array("uint32")]
I64 = Annotated[NDArray[np.int64], _array("int64")]
U64 = Annotated[NDArray[np.uint64], _array("uint64")]
F64 = Annotated[NDArray[np.float64], _array("float64")]
I32x2D = Annotated[NDArray[np.int32], _array("int32", 2)]
I64x2D = Annotated[NDArray[np.int64], _array("int64", 2)]
U64x2D = Annotated[NDArray[np.uint64], _array("uint64", 2)]
F64x2D = Annotated[NDArray[np.float64], _array("float64", 2)]

MutBools = Annotated[NDArray[np.bool_], _array("bool", writable=True)]
MutU8 = Annotated[NDArray[np.uint8], _array("uint8", writable=True)]
MutI8 = Annotated[NDArray[np.int8], _array("int8", writable=True)]
MutI32 = Annotated[NDArray[np.int32], _array("int32", writable=True)]
MutU32 = Annotated[NDArray[np.uint32], _array("uint32", writable=True)]
MutI64 = Annotated[NDArray[np.int64], _array("int64", writable=True)]
MutU64 = Annotated[NDArray[np.uint64], _array("uint64", writable=True)]
MutF64 = Annotated[NDArray[np.float64], _array("float64", writable=True)]
MutBools2D = Annotated[NDArray[np.bool_], _array("bool", 2, writable=True)]
MutI32x2D = Annotated[NDArray[np.int32], _array("int32", 2, writable=True)]
MutI64x2D = Annotated[NDArray[np.int64], _array("int64", 2, writable=True)]
MutU64x2D = Annotated[NDArray[np.uint64], _array("uint64", 2, writable=True)]
MutF64x2D = Annotated[NDArray[np.float64], _array("float64", 2, writable=True)]

# For helpers. numba compiles one for each literal that it is given, unless the caller writes np.int64(...).
Int = int | np.int64

_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean}
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}

_Function = TypeVar("_Function", bound=Callable[..., Any])
_compile_lock = threading.RLock()


class Kernel:
    """A function that is compiled, or loaded from the cache, when it is first needed."""

    def __init__(self, function: FunctionType, releases_gil: bool = True) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._options = {**_OPTIONS, "nogil": releases_gil}
        self._compiled: Callable[..., Any] | None = None
        self._call: Callable[..., Any] = lambda *arguments: self.load()(*arguments)

    # Once it is loaded, a call runs no Python.
    __call__ = property(operator.attrgetter("_call"))

    def load(self) -> Callable[..., Any]:
        work.before_waiting()
        with _compile_lock:
            if self._compiled is None:
                signature, dispatcher = self._signature, self._dispatcher
                dispatcher.compile(signature)
                dispatcher.disable_compile()
                self._compiled = self._call = dispatcher
            return self._compiled

    def is_cached(self) -> bool:
        """Whether `load` would find machine code for this source, on this processor."""
        if self._compiled is not None:
            return True
        # numba has no public way to ask; its version is pinned, and a test covers this.
        cache = self._dispatcher._cache
        key = cache._index_key(self._signature, self._dispatcher.targetctx.codegen())
        return key in cache._cache_file._load_index()

    @functools.cached_property
    def _signature(self) -> tuple[Any, ...]:
        hints = typing.get_type_hints(self._function, include_extras=True)
        parameters = [hints[name] for name in inspect.signature(self._function).parameters]
        return tuple(_SCALARS[hint] if hint in _SCALARS else hint.__metadata__[0] for hint in parameters)

    @functools.cached_property
    def _dispatcher(self) -> Any:
        # numba keys its cache on the kernel's own file alone, so the rest goes into the name.
        self._function.__qualname__ += "_" + _dependency_digest(self._function)
        try:
            return numba.njit(cache=True, **self._options)(self._function)
        except RuntimeError:  # Neither the package nor the home folder is writable.
            numba.config.CACHE_DIR = str(_private_temporary_folder())
            return numba.njit(cache=True, **self._options)(self._function)


KERNELS: list[Kernel] = []


def kernel(function: _Function) -> _Function:
    """Compile a function that Python calls, with positional arguments. It releases the GIL."""
    KERNELS.append(Kernel(cast(FunctionType, function)))
    return cast(_Function, KERNELS[-1])


def brief_kernel(function: _Function) -> _Function:
    """A kernel that keeps the GIL, since on a busy server getting it back takes longer than its work."""
    KERNELS.append(Kernel(cast(FunctionType, function), releases_gil=False))
    return cast(_Function, KERNELS[-1])


def helper(function: _Function) -> _Function:
    """Compile a function that only kernels and other helpers call."""
    return cast(_Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


@numba.extending.intrinsic
def store_fence(typing_context):  # type: ignore[no-untyped-def]
    """In a kernel: other cores see the stores before this no later than those after it. Free on x86."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("release")
        return context.get_dummy_value()

    return numba.void(), generate


@numba.extending.intrinsic
def integers_at(typing_context, address, size):  # type: ignore[no-untyped-def]
    """In a kernel: the `I64` array at an address, for one that takes any number of arrays. Python owns it."""
    kind = _array("int64")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, item_bytes = context.make_array(kind)(context, builder), context.get_constant(numba.intp, 8)
        data = builder.inttoptr(arguments[0], array.data.type)
        context.populate_array(
            array, data=data, shape=[arguments[1]], strides=[item_bytes], itemsize=item_bytes, meminfo=None
        )
        return array._getvalue()

    return kind(numba.int64, numba.int64), generate


def _dependency_digest(function: FunctionType) -> str:
    """A digest of the helpers' files and the constants that `function` uses, and of bounds checking."""
    digest = hashlib.sha256(str(numba.config.BOUNDSCHECK).encode())
    seen, waiting = {function}, [function]
    files = set()
    while waiting:
        current = waiting.pop()
        for name in current.__code__.co_names:
            value = current.__globals__.get(name)
            called = getattr(value, "py_func", None)
            if isinstance(value, int | float | np.generic):
                digest.update(f"{name}={value!r}".encode())
            elif called is not None and called not in seen:
                seen.add(called)
                waiting.append(called)
                files.add(called.__code__.co_filename)
    for path in sorted(files - {function.__code__.co_filename}):
        digest.update(Path(path).read_bytes())
    return digest.hexdigest()[:10]


def _private_temporary_folder() -> Path:
    """Cached kernels are executed, so the folder must be one that no other user can write to."""
    folder = Path(tempfile.gettempdir()) / f"promlake-kernels-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid == os.getuid() and stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o022:
        return folder
    return Path(tempfile.mkdtemp(prefix="promlake-kernels-"))
