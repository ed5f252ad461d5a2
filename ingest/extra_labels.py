"""Labels that a write's URL gives to all its series, as `extra_label` does in VictoriaMetrics."""

from collections.abc import Mapping

import numpy as np

from promlake.common.errors import BadInputError
from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import METRIC_NAME

from .relabel import with_labels
from .request import WriteRequest
from .settings import IngestSettings

_MOST_LABELS = 16


def check_extra_labels(extra: Mapping[str, str], settings: IngestSettings) -> None:
    if len(extra) > _MOST_LABELS:
        raise BadInputError(f"a write may have {_MOST_LABELS} of extra_label: add the rest at the sender")
    for name, value in extra.items():
        if name in (METRIC_NAME, settings.ha_replica_label):
            raise BadInputError(f"extra_label cannot set {name}: set it at the sender")
        if max(len(name.encode()), len(value.encode())) > settings.max_label_size:
            raise BadInputError(f"the extra_label {name[:100]!r} is longer than max_label_size: shorten it")


def add_extra_labels(request: WriteRequest, extra: Mapping[str, str]) -> None:
    """They replace labels of the same name."""
    if len(series := np.flatnonzero(request.series_with_points())):
        labels = with_labels(request.labels_of(series), extra)
        request.fingerprints[series] = fingerprints_of(labels)
        request.labels_of = lambda positions: labels.take(series.searchsorted(positions))
