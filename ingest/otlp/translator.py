"""The translator's process, as the server sees it.

Translating runs Python for each data point. In a process of its own, at a low priority and with a limit on
its memory, that takes nothing from remote write or from queries.
"""

import itertools
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from promlake.common import framing
from promlake.common.errors import BadInputError, RetryLaterError, TooLargeError
from promlake.common.framing import Frame
from promlake.common.units import MIB
from promlake.ingest.settings import IngestSettings
from promlake.model.batch import Refusal

from .messages import Job

_OWN_BYTES = 64 * MIB
# A parsed message takes about five times its size, and JSON twice that. The queue follows `memory_limit`.
_BYTES_PER_QUEUE_BYTE = 16


class Translated(NamedTuple):
    """`points` counts every data point that was sent, and `samples` what the remote-write `bodies` hold."""

    points: int
    samples: int
    refusals: list[Refusal]
    bodies: list[bytes]
    # Those of `target_info`, which the sender did not send.
    info_bodies: list[bytes]


class Translator:
    """One request at a time. The process starts with the first, and again if it has ended."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "promlake-otlp")
        self._process: subprocess.Popen[bytes] | None = None

    def submit(
        self, body: bytes, is_json: bool, is_gzip: bool, settings: IngestSettings
    ) -> Future[Translated]:
        job = Job(
            is_json,
            is_gzip,
            settings.otlp_promote_resource_attributes,
            settings.max_write_samples,
            settings.max_write_decompressed_size,
            _OWN_BYTES + _BYTES_PER_QUEUE_BYTE * settings.max_write_queue_size,
        )
        return self._thread.submit(self._translate, Frame("translate", list(job), body))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if process := self._process:
            process.kill()
        self._thread.shutdown()
        self._end_process()

    def _translate(self, request: Frame) -> Translated:
        kind, fields, content = self._exchange(request)
        if kind == "too_large":
            self._end_process()  # It would keep its memory.
            raise TooLargeError(fields)
        if kind == "invalid":
            raise BadInputError(fields)
        points, samples, refusals, sizes, first_info = fields
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        bodies = [content[start:end] for start, end in bounds]
        refusals = [Refusal(*refusal) for refusal in refusals]
        return Translated(points, samples, refusals, bodies[:first_info], bodies[first_info:])

    def _exchange(self, request: Frame) -> Frame:
        if self._process is None or self._process.poll() is not None:
            self._end_process()
            command, pipe = [sys.executable, "-P", "-m", str(__package__)], subprocess.PIPE
            # Its own process group keeps a terminal's Ctrl-C from it.
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, process_group=0)
        assert self._process.stdin and self._process.stdout
        try:
            framing.send(self._process.stdin.fileno(), request)
            return framing.receive(self._process.stdout.fileno())
        except ConnectionError:
            self._end_process()
            raise RetryLaterError("the OTLP translator's process ended; send the request again") from None

    def _end_process(self) -> None:
        if self._process is not None:
            with self._process as process:
                process.kill()
            self._process = None
