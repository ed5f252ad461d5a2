"""How the simulated exporters describe their series.

Two things differ between machines and change over time: *variables*, which fill label values written
as `$name`, and *signals*, numbers such as a GPU's load that values follow. cluster.py sets both.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

GAUGE, COUNTER, BUCKET, SUM = range(4)

LabelChoices = Mapping[str, str | Sequence[str]]


class SeriesShape(NamedTuple):
    """A level of `base + gain * signal`: a gauge's value, or a counter's rise per second.

    For a bucket the level is its share of the observations, and for a sum their mean.
    """

    kind: int
    base: float
    gain: float = 0
    signal: str = "online"
    noise: float = 0  # From scrape to scrape, relative to the level.
    spread: float = 0  # From series to series, relative to the level.
    step: float = 1  # The exporter's resolution; 0 for all of a double's digits.
    ceiling: float = math.inf
    observations_per_second: float = 0


def gauge(base: float, gain: float = 0, signal: str = "online", **options: float) -> SeriesShape:
    return SeriesShape(GAUGE, base, gain, signal, **options)


def counter(base: float, gain: float = 0, signal: str = "online", **options: float) -> SeriesShape:
    return SeriesShape(COUNTER, base, gain, signal, **{"noise": 0.15, "spread": 0.1, **options})


def follows(signal: str) -> SeriesShape:
    return gauge(0, 1, signal)


ZERO = gauge(0)
ONE = gauge(1)


class Series(NamedTuple):
    """One series of every machine that runs the exporter. It exists while the signal `when` is not 0."""

    labels: dict[str, str]
    shape: SeriesShape
    when: str
    stream: int  # Series with the same stream, such as a histogram's, draw the same random numbers.


@dataclass
class Exporter:
    job: str
    target_labels: Mapping[str, str]
    scrapes_per_update: int = 1
    # An exporter that stamps its own samples does not keep to the scrape's rhythm.
    own_timestamps: bool = False
    one_for_all_machines: bool = False
    series: list[Series] = field(default_factory=list)
    types: dict[str, str] = field(default_factory=dict)

    def add(
        self, name: str, shape: SeriesShape, labels: LabelChoices | None = None, when: str = "online"
    ) -> None:
        """A series for every combination of the label values."""
        for chosen in _combinations(labels or {}):
            self.add_copies(name, shape, [chosen], when)

    def add_copies(
        self, name: str, shape: SeriesShape, label_sets: Sequence[dict[str, str]], when: str = "online"
    ) -> None:
        """Series that all have the same values."""
        self.types[name] = "counter" if shape.kind == COUNTER or name.endswith("_total") else "gauge"
        stream = len(self.series)
        for labels in label_sets:
            self._append(name, labels, shape, when, stream)

    def add_all(
        self,
        pattern: str,
        shapes: Mapping[str, SeriesShape],
        labels: LabelChoices | None = None,
        when: str = "online",
    ) -> None:
        """A metric for each key of `shapes`, which replaces the `*` in `pattern`."""
        for part, shape in shapes.items():
            self.add(pattern.replace("*", part), shape, labels, when)

    def add_histogram(
        self,
        name: str,
        bounds: Sequence[float],
        median: float,
        per_second: float,
        labels: LabelChoices | None = None,
        slowed_by: str = "",
    ) -> None:
        """Log-normal observations, which take 12 times as long while the signal `slowed_by` is 1."""
        self.types[name] = "histogram"
        slow_median = median * 12 if slowed_by else median

        def shape(kind: int, usual: float, slow: float) -> SeriesShape:
            signal = slowed_by or "online"
            return SeriesShape(
                kind, usual, slow - usual, signal, 0.3, 0.2, float(kind == BUCKET), math.inf, per_second
            )

        for chosen in _combinations(labels or {}):
            stream = len(self.series)
            for bound in [*bounds, math.inf]:
                le = "+Inf" if bound == math.inf else repr(float(bound))
                share = shape(BUCKET, _share_below(bound, median), _share_below(bound, slow_median))
                self._append(f"{name}_bucket", {**chosen, "le": le}, share, "online", stream)
            self._append(f"{name}_sum", chosen, shape(SUM, median * 1.4, slow_median * 1.4), "online", stream)
            self._append(f"{name}_count", chosen, shape(BUCKET, 1, 1), "online", stream)

    def add_scrape_report(self, duration_seconds: float, when: str = "online") -> None:
        """What the scraper itself records about each target."""
        self.add("scrape_samples_scraped", gauge(len(self.series)), when=when)
        self.add("scrape_duration_seconds", gauge(duration_seconds, noise=0.2, step=1e-9), when=when)
        self.add("up", ONE, when=when)

    def _append(self, name: str, labels: dict[str, str], shape: SeriesShape, when: str, stream: int) -> None:
        common = {"__name__": name, "job": self.job, **self.target_labels}
        self.series.append(Series(common | labels, shape, when, stream))


def _combinations(labels: LabelChoices) -> Iterator[dict[str, str]]:
    choices = [[values] if isinstance(values, str) else values for values in labels.values()]
    return (dict(zip(labels, values, strict=True)) for values in itertools.product(*choices))


def _share_below(bound: float, median: float) -> float:
    return (1 + math.erf(math.log(bound / median) / (0.8 * math.sqrt(2)))) / 2
