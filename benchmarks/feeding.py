"""Ways to feed the simulated fleet to a server."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from promlake.common.units import HOUR_MS, MINUTE_MS, now_ms
from promlake.server.demo.fleet import Fleet
from promlake.server.demo.sender import Sender

from .bench import Bench
from .contenders import Contender

_PROGRESS_SECONDS = 15


def start_before_now(duration_ms: int, alignment_ms: int = MINUTE_MS) -> int:
    return (now_ms() - duration_ms) // alignment_ms * alignment_ms


def start_of_history(duration_ms: int) -> int:
    """Prometheus's blocks begin at even hours; starting there spares it a part-filled one."""
    return start_before_now(duration_ms, 2 * HOUR_MS)


def send_scrapes(bench: Bench, sender: Sender, fleet: Fleet, scrapes: int) -> None:
    """One sample in each series' entry, as live senders have it, but with no pause between scrapes."""
    reported = time.monotonic()
    for done in range(scrapes):
        sender.send(fleet.scrape())
        if time.monotonic() > reported + _PROGRESS_SECONDS:
            reported = time.monotonic()
            bench.say(f"{done + 1} of {scrapes} scrapes sent")


def preload(bench: Bench, server: Contender, fleet: Fleet, end_ms: int, pauses: bool = False) -> int:
    """Send the fleet's history in bulk, and return the number of samples.

    With `pauses` the server merges on the way, as it would have if the history had come in real time.
    """
    sender, reported = Sender(server.write_url), time.monotonic()

    def report() -> None:
        nonlocal reported
        if pauses:
            server.finish_background_work()
        if time.monotonic() > reported + _PROGRESS_SECONDS:
            reported = time.monotonic()
            bench.say(
                f"{(fleet.now_ms - fleet.start_ms) / (end_ms - fleet.start_ms):.0%} of the history sent"
            )

    sender.send_history(fleet, end_ms, report)
    server.show_writes()
    return sender.totals.samples


@contextlib.contextmanager
def live_ingest(
    server: Contender, fleet: Fleet, clock_ms: Callable[[], int] | None = None
) -> Iterator[Sender]:
    """Scrape at the real pace until the block ends. Without a clock, time goes on from the last scrape."""
    sender, behind_ms = Sender(server.write_url), now_ms() - fleet.now_ms
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(sender.send_live, fleet, clock_ms or (lambda: now_ms() - behind_ms))
        try:
            yield sender
        finally:
            sender.stopped.set()
        sending.result()


def lost_samples(server: Contender, fleet: Fleet, nodes: int) -> int:
    """Or doubled, of a gauge that every node has. The last scrape, which may have been cut, is left out."""
    server.show_writes()
    duration_ms = fleet.now_ms - fleet.interval_ms - fleet.start_ms
    query = f"sum(count_over_time(node_load1[{duration_ms // 1000}s]))"
    found = sum(float(one["value"][1]) for one in server.query(query, (fleet.start_ms + duration_ms) / 1000))
    return abs(nodes * (duration_ms // fleet.interval_ms) - round(found))
