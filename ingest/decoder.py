"""From a compressed remote-write body to columns."""

import numpy as np
from numpy.typing import NDArray

from promlake.common.words import PADDING_BYTES
from promlake.model.batch import Points
from promlake.model.tables import STALE_BITS, Table
from promlake.storage.write.screening import take_points

from . import parsing
from .compression import Decompressor
from .decoded_labels import DecodedLabels
from .exemplars import DecodedExemplars
from .histograms import DecodedHistograms
from .metadata import KnownMetadata, read_metadata
from .problems import EXPANDS_TOO_FAR, TOO_MANY_SAMPLES, request_error
from .request import WriteRequest
from .settings import IngestSettings

_MIN_ROOM = 256


class Decoder:
    """For one thread. On the usual path it leaves Python twice: to decompress, and to parse."""

    def __init__(self) -> None:
        self.known_metadata = KnownMetadata()
        self._decompressor = Decompressor()
        self._pair_hints = np.zeros(parsing.SLOTS, np.int32)
        self._name_hints = np.zeros(parsing.SLOTS, np.int32)
        # How much to allocate for each thing that the kernel fills. It follows the recent requests.
        self.room = [_MIN_ROOM] * (parsing.METADATA + 1)

    def decode(
        self, body: bytes, encoding: str, is_v2: bool, settings: IngestSettings
    ) -> tuple[WriteRequest, DecodedLabels]:
        """Raises BadInputError if nothing can be stored; lesser faults become the request's refusals."""
        data = self._decompressor.decompress(body, encoding, settings.max_write_decompressed_size)
        ceilings = _ceilings(settings)
        room = list(map(min, self.room, ceilings))
        while isinstance(outcome := self._parse(data, is_v2, settings, room), int):
            if room[outcome] == ceilings[outcome]:
                is_size = outcome in (parsing.LABELS, parsing.PAIRS, parsing.TEXT, parsing.SYMBOLS)
                raise request_error(EXPANDS_TOO_FAR if is_size else TOO_MANY_SAMPLES, settings)
            room[outcome] = min(room[outcome] * 8, ceilings[outcome])
        return outcome

    def _parse(
        self, data: NDArray[np.uint8], is_v2: bool, settings: IngestSettings, room: list[int]
    ) -> tuple[WriteRequest, DecodedLabels] | int:
        """The decoded request, or what needs more room."""
        symbols = np.empty((room[parsing.SYMBOLS], 2), np.int32)
        fingerprints = np.empty((room[parsing.SERIES], 2), np.uint64)
        problems = np.empty(room[parsing.SERIES], np.uint8)
        ends, labels = np.empty(room[parsing.SERIES] + 1, np.int64), np.empty(room[parsing.LABELS], np.int32)
        pairs = np.empty((room[parsing.PAIRS], parsing.PAIR_COLUMNS), np.int32)
        hashes, text = np.empty((room[parsing.PAIRS], 2), np.uint64), np.empty(room[parsing.TEXT], np.uint8)
        series = np.empty(room[parsing.SAMPLES], np.int32)
        times, bits = np.empty(room[parsing.SAMPLES], np.int64), np.empty(room[parsing.SAMPLES], np.int64)
        extras = np.empty((room[parsing.EXTRAS], parsing.EXTRA_COLUMNS), np.int32)
        metadata = np.empty((room[parsing.METADATA], parsing.METADATA_COLUMNS), np.int64)
        counts = np.empty(len(room), np.int64)
        failure, invalid_series = parsing.parse_message(
            data,
            is_v2,
            settings.max_labels_per_series,
            settings.max_label_size,
            settings.max_write_decompressed_size,
            self._pair_hints, self._name_hints, self.known_metadata.digests(),
            symbols, fingerprints, problems, ends, labels, pairs, hashes, text,
            series, times, bits, extras, metadata, counts,
        )  # fmt: skip
        if failure >= parsing.FULL:
            return failure - parsing.FULL
        if failure:
            raise request_error(failure, settings)
        used = counts.tolist()
        self.room = [
            max(now + now // 2, before - before // 16, _MIN_ROOM)
            for now, before in zip(used, self.room, strict=True)
        ]
        if used[parsing.SAMPLES] + used[parsing.EXTRAS] > settings.max_write_samples:
            raise request_error(TOO_MANY_SAMPLES, settings)

        series_count, sample_count = used[parsing.SERIES], used[parsing.SAMPLES]
        decoded = DecodedLabels(ends[: series_count + 1], labels, pairs[: used[parsing.PAIRS]], hashes, text)
        samples = Points(series[:sample_count], times[:sample_count], bits[:sample_count].view(np.float64))
        request = WriteRequest(
            settings, fingerprints[:series_count], decoded.rows, {Table.SAMPLES: samples}, len(data)
        )
        if used[parsing.EXTRAS]:
            extras = extras[: used[parsing.EXTRAS]]
            _add_histograms(request, data, extras[extras[:, 0] == parsing.HISTOGRAM])
            symbols = symbols[: used[parsing.SYMBOLS]]
            _add_exemplars(
                request, data, extras[extras[:, 0] == parsing.EXEMPLAR], symbols if is_v2 else None
            )
        if invalid_series:
            request.refuse_series(problems)
        if used[parsing.METADATA]:
            metadata = metadata[: used[parsing.METADATA]]
            request.metadata = read_metadata(data, metadata, is_v2, settings.max_label_size)
            request.metadata_digests = metadata[:, 0].astype(np.uint64)
        return request, decoded


def _ceilings(settings: IngestSettings) -> list[int]:
    """The most room that any array may get. No real label or symbol takes under 8 bytes of a request."""
    ceilings = [settings.max_write_samples] * (parsing.METADATA + 1)
    for kind in (parsing.SYMBOLS, parsing.LABELS, parsing.PAIRS):
        ceilings[kind] = settings.max_write_decompressed_size // 8 + 1
    ceilings[parsing.TEXT] = settings.max_write_decompressed_size + PADDING_BYTES
    return ceilings


def _add_histograms(request: WriteRequest, data: NDArray[np.uint8], extras: NDArray[np.int32]) -> None:
    if len(extras) == 0:
        return
    decoded = DecodedHistograms(data, extras[:, 2:].copy(), request.settings.max_write_decompressed_size)
    if decoded.failure:
        raise request_error(decoded.failure, request.settings)
    points, problems = Points(extras[:, 1].copy(), decoded.ts_ms, decoded.payload()), decoded.problems
    request.stale_histograms = int(np.count_nonzero(decoded.is_stale))
    if request.stale_histograms:
        samples, markers = request.points[Table.SAMPLES], np.full(request.stale_histograms, STALE_BITS)
        request.points[Table.SAMPLES] = Points(
            np.concatenate([samples.series, points.series[decoded.is_stale]]),
            np.concatenate([samples.ts_ms, points.ts_ms[decoded.is_stale]]),
            np.concatenate([samples.payload, markers.view(np.float64)]),
        )
        live = np.flatnonzero(~decoded.is_stale)
        points, problems = take_points(points, live), problems[live]
    request.points[Table.HISTOGRAMS] = request.without_refused(points, problems)


def _add_exemplars(
    request: WriteRequest,
    data: NDArray[np.uint8],
    extras: NDArray[np.int32],
    symbols: NDArray[np.int32] | None,
) -> None:
    if len(extras) == 0:
        return
    max_bytes = request.settings.max_write_decompressed_size
    decoded = DecodedExemplars(data, extras[:, 2:].copy(), symbols, max_bytes)
    if decoded.failure:
        raise request_error(decoded.failure, request.settings)
    points = Points(extras[:, 1].copy(), decoded.ts_ms, decoded.payload())
    request.points[Table.EXEMPLARS] = request.without_refused(points, decoded.problems)
