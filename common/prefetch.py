"""Reads that wait on a network, several at a time."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

from . import work

_AHEAD = 8
_CHECK_EVERY_SECONDS = 0.05
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def read_ahead(
    items: Iterable[_Item],
    cached: Callable[[_Item], _Result | None],
    load: Callable[[_Item], _Result],
    pool: Executor | None,
    checkpoint: Callable[[], None],
) -> Iterator[tuple[_Item, _Result]]:
    """Each item with its result, in order. Without a pool, each is loaded here, when its turn comes."""
    waiting: deque[tuple[_Item, _Result | Future[_Result]]] = deque()

    def take() -> tuple[_Item, _Result]:
        item, result = waiting.popleft()
        return item, awaited(result, checkpoint) if isinstance(result, Future) else result

    try:
        for item in items:
            checkpoint()
            if (result := cached(item)) is None:
                work.before_waiting()
            if pool is None:
                yield item, load(item) if result is None else result
                continue
            waiting.append((item, pool.submit(load, item) if result is None else result))
            if len(waiting) > _AHEAD:
                yield take()
        while waiting:
            yield take()
    finally:
        for _, unwanted in waiting:
            if isinstance(unwanted, Future):
                unwanted.cancel()


def awaited(future: Future[_Result], checkpoint: Callable[[], None]) -> _Result:
    """The wait ends as soon as `checkpoint` raises."""
    while not future.done():
        work.before_waiting()
        try:
            future.exception(_CHECK_EVERY_SECONDS)
        except TimeoutError:
            checkpoint()
    return future.result()


def in_background(work: Callable[[], _Result], thread_name: str) -> Future[_Result]:
    """Not on a pool, whose threads the process waits for when it exits."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=thread_name, daemon=True).start()
    return future
