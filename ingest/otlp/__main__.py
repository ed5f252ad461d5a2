"""The translator's process. It answers each frame on stdin with one on stdout, and ends with its parent."""

import contextlib
import gzip
import io
import os
import resource
import zlib

import orjson
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.metrics.v1.metrics_pb2 import MetricsData

from promlake.common import framing
from promlake.common.errors import BadInputError, TooLargeError
from promlake.common.framing import Frame
from promlake.ingest.sizes import too_large

from .messages import Job
from .translation import Translation
from .wire import Bodies

_NICENESS = 5


def _translate(job: Job, body: bytes) -> Frame:
    bodies = Bodies(job.max_samples, job.max_decompressed_bytes)
    translation = Translation(bodies, job.promoted_attributes)
    for group in _parse(job, body).resource_metrics:
        translation.add(group)
    of_points, samples = bodies.take(), bodies.samples
    translation.add_target_info()
    finished, refusals = of_points + bodies.take(), [*translation.refusals.values()]
    fields = [translation.points, samples, refusals, [*map(len, finished)], len(of_points)]
    return Frame("translated", fields, b"".join(finished))


def _parse(job: Job, body: bytes) -> MetricsData:
    """An export request is the same on the wire."""
    if job.is_gzip:
        try:
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(job.max_decompressed_bytes + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise BadInputError(f"the body is not valid gzip ({error}). Check Content-Encoding") from None
    if len(body) > job.max_decompressed_bytes:
        raise too_large(job.max_decompressed_bytes)
    try:
        if not job.is_json:
            return MetricsData.FromString(body)
        if not isinstance(document := orjson.loads(body), dict):
            raise ValueError("it is not an object")
        return json_format.ParseDict(document, MetricsData(), ignore_unknown_fields=True)
    except (DecodeError, json_format.ParseError, ValueError, TypeError) as error:
        raise BadInputError(
            f"the body is not an OTLP metrics request in {'JSON' if job.is_json else 'protobuf'} "
            f"({str(error)[-300:]}). Check Content-Type"
        ) from None


def _answer(request: Frame) -> Frame:
    job = Job(*request.fields)
    with contextlib.suppress(ValueError):  # The limit is lower already.
        hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (job.max_memory_bytes, hard_limit))
    try:
        return _translate(job, request.body)
    except BadInputError as error:
        return Frame("too_large" if isinstance(error, TooLargeError) else "invalid", str(error))
    except MemoryError:
        return Frame("too_large", "the request takes too much memory to translate. Send smaller batches")


def main() -> None:
    os.nice(_NICENESS)
    with contextlib.suppress(ConnectionError):
        while True:
            framing.send(1, _answer(framing.receive(0)))


main()
