"""Functions that visit every float of every window. See `windows` for what a window is."""

import math

from promlake.common.jit import F64, I64, F64x2D, MutF64, MutF64x2D, helper, kernel
from promlake.query.engine.cells import absent

from .integers import signed, unsigned
from .statistics import kahan_add, mean_add, quantile_of
from .windows import ONE, advance, live_steps

SUM, MEAN, VARIANCE, DEVIATION, SLOPE, PREDICTION, SMOOTHED, QUANTILE, MEDIAN_DEVIATION = range(9)

_VISITS_PER_CALL = 1_000_000


@helper
def _mean(values: F64, low: int, high: int) -> float:
    total = error = count = 0.0
    for i in range(low, high):
        total, error, count = mean_add(total, error, count, values[i])
    return total + error if count < 0 else total / count + error / count


@helper
def _variance(values: F64, low: int, high: int) -> float:
    count = mean = mean_error = squares = squares_error = 0.0
    for i in range(low, high):
        count += 1
        distance = values[i] - (mean + mean_error)
        mean, mean_error = kahan_add(mean, mean_error, distance / count)
        squares, squares_error = kahan_add(
            squares, squares_error, distance * (values[i] - (mean + mean_error))
        )
    return (squares + squares_error) / count


@helper
def _fit_line(ts_ms: I64, values: F64, low: int, high: int, origin_ms: int) -> tuple[float, float]:
    """The least-squares slope per second, and the line's value at the origin."""
    x = y = xy = xx = x_error = y_error = xy_error = xx_error = 0.0
    is_flat = True
    for i in range(low, high):
        seconds = (ts_ms[i] - origin_ms) / 1000
        is_flat &= values[i] == values[low]
        x, x_error = kahan_add(x, x_error, seconds)
        y, y_error = kahan_add(y, y_error, values[i])
        xy, xy_error = kahan_add(xy, xy_error, seconds * values[i])
        xx, xx_error = kahan_add(xx, xx_error, seconds * seconds)
    if is_flat:
        return (math.nan, math.nan) if abs(values[low]) == math.inf else (0.0, values[low])
    count = float(high - low)
    x, y, xy, xx = x + x_error, y + y_error, xy + xy_error, xx + xx_error
    slope = (xy - x * y / count) / (xx - x * x / count)
    return slope, y / count - slope * x / count


@helper
def _smooth(values: F64, low: int, high: int, smoothing: float, trend_factor: float) -> float:
    earlier, level, trend = 0.0, values[low], values[low + ONE] - values[low]
    for i in range(low + ONE, high):
        if i > low + ONE:
            trend = trend_factor * (level - earlier) + (1 - trend_factor) * trend
        earlier, level = level, smoothing * values[i] + (1 - smoothing) * (level + trend)
    return level


@kernel
def scan(
    function: int,
    offsets: I64,
    ts_ms: I64,
    values: F64,
    ends_ms: I64,
    length_ms: int,
    times_ms: I64,
    parameters: F64x2D,
    scratch: MutF64,
    out: MutF64x2D,
    done: int,
) -> int:
    """Fill some more of `out`, after its first `done` cells. Returns how many are now filled."""
    steps = len(ends_ms)
    visits = 0
    for row in range(done // steps, len(offsets) - 1):
        low = high = unsigned(offsets[row])
        end = unsigned(offsets[row + 1])
        first_step, end_step = live_steps(offsets, ts_ms, ends_ms, length_ms, row, out)
        for step in range(max(done - row * steps, first_step), end_step):
            if visits > _VISITS_PER_CALL:
                return row * steps + step
            high = advance(ts_ms, high, end, ends_ms[step])
            low = advance(ts_ms, low, high, ends_ms[step] - length_ms)
            size = signed(high - low)
            visits += size
            if size < (2 if SLOPE <= function <= SMOOTHED else 1):
                result = absent()
            elif function <= MEAN:
                total = error = 0.0
                for i in range(low, high):
                    total, error = kahan_add(total, error, values[i])
                if function == SUM:
                    result = total + error
                else:
                    result = (
                        total / size + error / size if abs(total) < math.inf else _mean(values, low, high)
                    )
            elif function <= DEVIATION:
                result = _variance(values, low, high)
                if function == DEVIATION:
                    result = math.sqrt(result)
            elif function <= PREDICTION:
                origin_ms = ts_ms[low] if function == SLOPE else times_ms[step]
                result, intercept = _fit_line(ts_ms, values, low, high, origin_ms)
                if function == PREDICTION:
                    result = result * parameters[0, step] + intercept
            elif function == SMOOTHED:
                result = _smooth(values, low, high, parameters[0, step], parameters[1, step])
            else:
                for k in range(size):
                    scratch[k] = values[low + unsigned(k)]
                result = quantile_of(scratch, size, parameters[0, step] if function == QUANTILE else 0.5)
                if function == MEDIAN_DEVIATION:
                    has_nan = math.isnan(scratch[0])  # The median has moved those to the front.
                    for k in range(size):
                        scratch[k] = abs(scratch[k] - result)
                    result = math.nan if has_nan else quantile_of(scratch, size, 0.5)
            out[row, step] = result
    return out.size
