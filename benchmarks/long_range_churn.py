"""The long ranges on the demo's GPUs, which get new series whenever a job ends, every few hours."""

from collections.abc import Callable

from promlake.server.demo.fleet import Fleet
from promlake.server.demo.sender import Sender

from .bench import Bench
from .long_range import QUERIED, measure_long_ranges


def run(bench: Bench) -> None:
    measure_long_ranges(bench, _gpus_with_churn)


def _gpus_with_churn(nodes: int, start_ms: int) -> Callable[[Sender, int], None]:
    fleet = Fleet(nodes, start_ms, shards=1, metrics=QUERIED, forms=["honor-labels"])
    return lambda sender, end_ms: sender.send_history(fleet, end_ms)
