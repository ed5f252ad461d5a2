"""Runs one regular expression in a process that can be killed. It imports little, to start quickly.

One frame comes on stdin, and one with the answer and the CPU time that it took goes to stdout.
Strings travel in a frame's body as Arrow lays them out: 32-bit offsets, and then the text.
"""

import array
import contextlib
import itertools
import os
import resource
import threading
import time
from collections.abc import Sequence
from typing import Any

import re2

from . import framing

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


def _apply(strings: bytes, count: int, pattern: str, template: list[str | int] | None) -> bytes:
    """A byte for each string, 1 if it matches; with a template, each string's expansion."""
    text_start = 4 * (count + 1)
    compiled, offsets = compile_regex(pattern), memoryview(strings)[:text_start].cast("i")
    values = (strings[text_start + start : text_start + end] for start, end in itertools.pairwise(offsets))
    if template is None:
        return bytes(compiled.search(value) is not None for value in values)
    parts = [part.encode() if isinstance(part, str) else part for part in template]
    expanded = [
        b"".join(part if isinstance(part, bytes) else match[part] or b"" for part in parts) if match else b""
        for match in map(compiled.search, values)
    ]
    return b"".join([array.array("i", itertools.accumulate(map(len, expanded), initial=0)), *expanded])


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    operation, (data_bytes, *arguments), strings = framing.receive(0)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (OWN_BYTES + data_bytes,) * 2)
    program = describe(*arguments) if operation == "describe" else None
    body = _apply(strings, *arguments) if operation == "apply" else b""
    framing.send(1, framing.Frame("answer", {"program": program, "seconds": time.process_time()}, body))
    os._exit(0)


if __name__ == "__main__":
    main()
