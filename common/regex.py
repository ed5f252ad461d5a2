"""Regular expressions that stop with their request.

A call to RE2 cannot be interrupted, but takes at most a step for each instruction and byte. So values are
matched in batches of bounded steps, and what cannot be cut that small runs in a process of its own.
"""

from __future__ import annotations

import hashlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from . import framing, regex_process, work
from .arrays import numpy_of, ranges_within, string_buffers
from .cache import Cache
from .errors import BadInputError, ExecutionError
from .framing import Frame
from .regex_process import TOO_LARGE, Program
from .units import KIB, MIB

# About 0.1 s at worst, and under a millisecond for most patterns.
STEPS_PER_CALL = 20_000_000
_BRIEF_STEPS = STEPS_PER_CALL // 10
# Compiling holds the GIL. Within these it takes milliseconds.
_SMALL_CHARACTERS = 16 * KIB
_SMALL_UNICODE_CLASSES = 16
_SMALL_PROGRAM_BYTES = 512 * KIB
# Without counted repeats and Unicode, a program is about as long as its pattern.
_BRIEF_CHARACTERS, _SLOW_TO_COMPILE = 128, re.compile(r"[^ -z|~]|\\[pP]")
# Arrow compiles again for each batch. Starting a process costs as much as compiling this many
# instructions, and the process spends as much on a value as on this many.
_PROCESS_INSTRUCTIONS, _VALUE_INSTRUCTIONS = 200_000, 15
_ENTRY_BYTES = 500

_compiled: Cache[Regex | str] = Cache(4 * MIB)
# What processes found. A label's values are mostly the same from one day, or one refresh, to the next.
_found: Cache[NDArray[np.bool_]] = Cache(8 * MIB)


def anchored(pattern: str) -> str:
    """As PromQL reads a pattern: it must match the whole value, and a dot matches a newline."""
    # An open \Q would swallow the closing anchor.
    closing = r"\E" if re.search(r"(?<!\\)(?:\\\\)*\\Q(?:(?!\\E).)*$", pattern[-256:], re.DOTALL) else ""
    return f"^(?s:{pattern}{closing})$"


@dataclass(frozen=True, slots=True)
class Regex:
    pattern: str
    is_small: bool
    instructions: int
    group_count: int
    group_numbers: dict[str, int]

    @classmethod
    def whole(cls, pattern: str) -> Regex:
        """It must match a whole value. Raises BadInputError."""
        # Alone as well, or `a)(b` would pass.
        return cls._compile((pattern, anchored(pattern)))

    @classmethod
    def anywhere(cls, pattern: str) -> Regex:
        return cls._compile((pattern,))

    @classmethod
    def _compile(cls, patterns: tuple[str, ...]) -> Regex:
        regex = _compiled.get(patterns)
        if regex is None:
            work.checkpoint()
            pattern = patterns[-1]
            if len(pattern) > _BRIEF_CHARACTERS or _SLOW_TO_COMPILE.search(pattern):
                work.before_waiting()
            program: Program | str = TOO_LARGE
            unicode_classes = pattern.count(r"\p") + pattern.count(r"\P")
            if len(pattern) <= _SMALL_CHARACTERS and unicode_classes <= _SMALL_UNICODE_CLASSES:
                program = regex_process.describe(patterns, _SMALL_PROGRAM_BYTES)
            if not (is_small := program != TOO_LARGE):
                answer = _in_process(Frame("describe", [0, patterns]))
                program = answer.fields["program"] if answer else TOO_LARGE
            regex = program if isinstance(program, str) else cls(pattern, is_small, *program)
            _compiled.put(patterns, regex, _ENTRY_BYTES + sum(map(sys.getsizeof, patterns)))
        if isinstance(regex, str):
            raise BadInputError(f"error parsing regexp: {regex}")
        return regex

    def matches(self, values: pa.StringArray) -> NDArray[np.bool_]:
        batches = self._batches(values, self.instructions)
        if batches is None:
            return self._matches_in_process(values)
        found = np.zeros(len(values), np.bool_)
        for first, batch in batches:
            hits = pc.match_substring_regex(batch, self.pattern)
            found[first:][numpy_of(pc.indices_nonzero(hits), np.int64)] = True
        return found

    def expand(
        self, values: pa.StringArray, template: Sequence[str | int], most_bytes: int
    ) -> pa.StringArray:
        """Text and numbered groups, filled in for values that match; anything for the others.

        The caller has reserved the result, which takes at most `most_bytes`.
        """
        # RE2's own templates stop at nine groups. Finding groups takes several passes.
        is_plain = all(isinstance(part, str) or part <= 9 for part in template)
        batches = self._batches(values, 3 * self.instructions + len(template)) if is_plain else None
        if batches is None:
            expanded = pa.py_buffer(self._apply(values, template, 3 * most_bytes + 100 * len(values)))
            return pa.StringArray.from_buffers(len(values), expanded, expanded[4 * (len(values) + 1) :])
        rewrite = "".join(
            part.replace("\\", "\\\\") if isinstance(part, str) else f"\\{part}" for part in template
        )
        return pa.concat_arrays([pc.replace_substring_regex(b, self.pattern, rewrite) for _, b in batches])

    def _batches(
        self, values: pa.StringArray, steps_per_byte: int
    ) -> Iterator[tuple[int, pa.StringArray]] | None:
        """Each with the position of its first value. None if it takes a process, or one is quicker."""
        if not self.is_small:
            return None
        room = STEPS_PER_CALL // steps_per_byte
        offsets = string_buffers(values)[0]
        # An empty value takes steps too.
        size = int(offsets[-1] - offsets[0]) + len(values)
        if size * steps_per_byte > _BRIEF_STEPS:
            work.before_waiting()
        if size <= room:
            return iter([(0, values)])
        if np.diff(offsets).max() >= room or (
            size // room * self.instructions > _PROCESS_INSTRUCTIONS + _VALUE_INSTRUCTIONS * len(values)
        ):
            return None
        return _with_checkpoints(values, offsets + np.arange(len(offsets)), room)

    def _matches_in_process(self, values: pa.StringArray) -> NDArray[np.bool_]:
        offsets, data = _own_buffers(values)
        key = tuple(
            hashlib.sha256(part).digest() for part in (self.pattern.encode(), offsets.data, data.data)
        )
        found = _found.get(key)
        if found is None:
            found = np.frombuffer(self._apply(values, None, len(values)), np.bool_)
            _found.put(key, found, _ENTRY_BYTES + found.nbytes)
        return found.copy()

    def _apply(
        self, values: pa.StringArray, template: Sequence[str | int] | None, answer_bytes: int
    ) -> bytes:
        offsets, data = _own_buffers(values)
        size_bytes = 2 * (offsets.nbytes + data.nbytes)
        with work.holding(size_bytes):
            fields = [size_bytes + answer_bytes, len(values), self.pattern, template]
            answer = _in_process(Frame("apply", fields, b"".join([offsets.data, data.data])))
        if answer is None:
            raise ExecutionError("a regular expression ran out of memory: use a simpler one")
        return answer.body


def _with_checkpoints(
    values: pa.StringArray, offsets: NDArray[np.int64], room: int
) -> Iterator[tuple[int, pa.StringArray]]:
    for first, end in ranges_within(offsets, room):
        work.checkpoint()
        yield first, values[first:end]


def _own_buffers(values: pa.StringArray) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    offsets, data = string_buffers(values)
    return offsets - offsets[0], data[offsets[0] : offsets[-1]]


def _usage(pid: int, started: float) -> tuple[float, int]:
    """A child's CPU seconds and resident bytes. Only Linux tells them: elsewhere its age stands in."""
    if sys.platform != "linux":
        return time.monotonic() - started, 0
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    user_ticks, system_ticks, pages = int(fields[11]), int(fields[12]), int(fields[21])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE")


def _in_process(request: Frame) -> Frame | None:
    """The request's first field is the memory that its data may take. None if the process ran out of it."""
    work.before_waiting()
    command, pipe = [sys.executable, "-P", "-m", regex_process.__name__], subprocess.PIPE
    started, counted_seconds, counted_bytes, answer = time.monotonic(), 0.0, 0, None

    def checkpoint() -> None:
        """The request pays for the process's time, and for its memory as that grows."""
        nonlocal counted_seconds, counted_bytes
        seconds, size_bytes = _usage(child.pid, started)
        work.add_child_seconds(seconds - counted_seconds)
        counted_seconds = seconds
        if size_bytes > counted_bytes:
            held.enter_context(work.holding(size_bytes - counted_bytes))
            counted_bytes = size_bytes
        work.checkpoint()

    # Its own session keeps a terminal's Ctrl-C from it.
    with (
        ExitStack() as held,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True) as child,
    ):
        assert child.stdin and child.stdout and child.stderr
        try:
            with suppress(ConnectionError):  # Its exit status says why it left.
                framing.send(child.stdin.fileno(), request)
                answer = framing.receive(child.stdout.fileno(), checkpoint=checkpoint)
            complaint = child.stderr.read()
            child.wait()
        finally:
            child.kill()
    if answer is not None:
        work.add_child_seconds(answer.fields["seconds"] - counted_seconds)
        return answer
    if child.returncode == -signal.SIGABRT or b"MemoryError" in complaint or b"allocate" in complaint:
        return None
    raise ChildProcessError(
        f"matching a regular expression ended with {child.returncode}: {complaint[-500:]!r}"
    )
