"""Where a series of floats and histograms changes or is reset, from one sample to the next."""

import numpy as np

from promlake.common.arrays import offsets_of
from promlake.query.engine.blocks import SampleBlock
from promlake.query.engine.cells import histogram_numbers, holds_histogram
from promlake.query.engine.context import Context
from promlake.query.engine.histograms.algebra import Flags, Numbers, are_equal, find_resets, have_one_layout
from promlake.query.engine.histograms.table import NOT_RESET, RESET, UNKNOWN


def find_breaks(context: Context, samples: SampleBlock, function: str) -> Flags:
    """Which samples differ from the one before, for "changes", or reset it. A change of type does both."""
    is_histogram = holds_histogram(samples.cells)
    later, earlier = samples.cells[1:], samples.cells[:-1]
    if function == "changes":
        breaks = (later != earlier) & ~(np.isnan(later) & np.isnan(earlier))
    else:
        breaks = later < earlier
    if samples.histograms is not None:
        breaks |= is_histogram[1:] != is_histogram[:-1]
        pairs = np.flatnonzero(is_histogram[1:] & is_histogram[:-1])
        numbers = histogram_numbers(later[pairs]), histogram_numbers(earlier[pairs])
        if function == "changes":
            breaks[pairs] = ~are_equal(samples.histograms, *numbers)
        else:
            breaks[pairs] = find_resets(context, samples.histograms, *numbers)
    return np.append(False, breaks)


def count_between(flags: Flags, lows: Numbers, highs: Numbers) -> Numbers:
    running = offsets_of(flags)
    return running[highs] - running[lows]


def with_reset_hints(context: Context, samples: SampleBlock, names_resets: bool) -> SampleBlock:
    """As Prometheus's storage gives them: "not a reset", or "unknown" wherever it would start a chunk.

    With `names_resets`, each is a reset or not. What came before a series' first sample here was not read,
    so that one is taken for no reset.
    """
    table = samples.histograms
    assert table is not None
    is_histogram, has_earlier = holds_histogram(samples.cells), np.ones(len(samples.cells) + 1, np.bool_)
    has_earlier[samples.offsets] = False
    hints = np.full(table.size, NOT_RESET, np.int8)
    places = np.flatnonzero(is_histogram & has_earlier[:-1])
    hints[histogram_numbers(samples.cells[places])] = UNKNOWN
    places = places[is_histogram[places - 1]]
    later, earlier = histogram_numbers(samples.cells[places]), histogram_numbers(samples.cells[places - 1])
    is_reset = find_resets(context, table, later, earlier)
    if not names_resets:
        is_reset |= table.is_gauge[earlier] | ~have_one_layout(table, later, earlier)
    hints[later] = np.where(is_reset, RESET if names_resets else UNKNOWN, NOT_RESET)
    return samples._replace(histograms=table._replace(hints=hints).as_gauges(table.is_gauge))
