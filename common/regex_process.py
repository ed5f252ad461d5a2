"""Runs one regular expression in a process that can be killed. It imports little, to start quickly.

One marshalled request comes on stdin. The answer and the CPU time that it took go to stdout.
"""

import contextlib
import marshal
import os
import resource
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

import re2

# Parsing a pattern can take a thousand times its length, and RE2's own limit does not cover that.
OWN_BYTES = 192 << 20
TOO_LARGE = "pattern too large - compile failed"

Program = tuple[int, int, dict[str, int]]


def compile_regex(pattern: str, max_bytes: int = 8 << 20) -> Any:
    options = re2.Options()
    options.log_errors, options.max_mem = False, max_bytes
    return re2._Regexp(pattern, options)  # Uncached, unlike re2.compile.


def describe(patterns: Sequence[str], max_bytes: int = 8 << 20) -> Program | str:
    """The last one's count of instructions, count of groups and named groups; or why one is invalid."""
    try:
        compiled = [compile_regex(pattern, max_bytes) for pattern in patterns][-1]
    except re2.error as error:
        reason = error.args[0]
        return (reason.decode(errors="replace") if isinstance(reason, bytes) else str(reason))[:200]
    return compiled.programsize, compiled.groups, dict(compiled.groupindex)


def _apply(pattern: str, offsets: bytes, data: bytes, template: list[bytes | int] | None) -> Any:
    """A byte for each value, 1 if it matches; with a template, each value's expansion."""
    compiled, ends = compile_regex(pattern), memoryview(offsets).cast("i")
    values = (data[ends[i] : ends[i + 1]] for i in range(len(ends) - 1))
    if template is None:
        return bytes(compiled.search(value) is not None for value in values)
    return [
        b"".join(part if isinstance(part, bytes) else match[part] or b"" for part in template)
        if match
        else b""
        for match in map(compiled.search, values)
    ]


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    data_bytes, operation, arguments = marshal.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (OWN_BYTES + data_bytes,) * 2)
    answer = describe(*arguments) if operation == "describe" else _apply(*arguments)
    marshal.dump((answer, time.process_time()), sys.stdout.buffer)
    sys.stdout.buffer.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
