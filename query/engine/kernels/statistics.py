"""Sums and quantiles with Prometheus's rounding, for use in other kernels."""

import math

import numpy as np

from promlake.common.jit import MutF64, helper


@helper
def kahan_add(total: float, error: float, value: float) -> tuple[float, float]:
    """Neumaier's compensated sum: the true total is `total + error`."""
    result = total + value
    lost = (total - result) + value if abs(total) >= abs(value) else (value - result) + total
    return result, 0.0 if abs(result) == math.inf else error + lost


@helper
def mean_add(total: float, error: float, count: float, value: float) -> tuple[float, float, float]:
    """Add to a mean. Once the sum would overflow, `total` holds the mean itself and `count` is negative."""
    if count >= 0:
        new_total, new_error = kahan_add(total, error, value)
        if abs(new_total) != math.inf or count == 0:
            return new_total, new_error, count + 1
        total, error, count = total / count, error / count, -count
    size = 1 - count
    share = (size - 1) / size
    total, error = kahan_add(share * total, share * error, value / size)
    return total, error, -size


@helper
def quantile_of(values: MutF64, size: int, quantile: float) -> float:
    """Of `values[:size]`, which it reorders. NaN counts as the lowest value."""
    if quantile != quantile:
        return math.nan
    if quantile < 0 or quantile > 1:
        return math.copysign(math.inf, quantile)
    low = 0
    for i in range(size):
        if values[i] != values[i]:
            values[i], values[low] = values[low], values[i]
            low += 1
    rank = quantile * (size - 1)
    wanted = int(rank)
    if wanted < low:
        return math.nan
    high = size - 1
    seed = np.uint64(size)
    while low < high:
        # Quickselect. A scattered pivot keeps it linear on sorted and periodic data.
        seed = seed * np.uint64(6364136223846793005) + np.uint64(1)
        pivot = values[low + np.int64(((seed >> np.uint64(32)) * np.uint64(high - low + 1)) >> np.uint64(32))]
        left, right = low, high
        while left <= right:
            while values[left] < pivot:
                left += 1
            while values[right] > pivot:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left += 1
                right -= 1
        if wanted <= right:
            high = right
        elif wanted >= left:
            low = left
        else:
            break
    above = values[size - 1]
    for i in range(wanted + 1, size):
        above = values[i] if values[i] < above else above
    weight = rank - wanted
    return values[wanted] * (1 - weight) + above * weight
