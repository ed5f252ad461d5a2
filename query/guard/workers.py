"""A bounded set of threads, with a bounded queue that serves clients in turn."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from promlake.common.errors import RetryLaterError

T = TypeVar("T")
_Task = tuple[Future[Any], Callable[[], Any]]


class Workers:
    def __init__(self, name: str, size: int, max_queued: int | None = None) -> None:
        self.name = name
        self.size = size
        self.max_queued = max_queued
        self.running = 0
        self.queued = 0
        self._lock = threading.Lock()
        self._queues: dict[Hashable, deque[_Task]] = {}
        # A stack: reusing the last thread keeps the others' allocator caches small.
        self._idle: list[SimpleQueue[_Task | None]] = []
        self._threads: list[threading.Thread] = []
        self._is_closed = False

    @property
    def has_room(self) -> bool:
        return self.running < self.size

    def submit(self, owner: Hashable, function: Callable[[], T]) -> Future[T]:
        """When the queue is full, the newest task of the owner with the most in it fails."""
        future: Future[T] = Future()
        with self._lock:
            if self.has_room:
                self._start((future, function))
                return future
            self._queues.setdefault(owner, deque()).append((future, function))
            self.queued += 1
            evicted = self._evict(owner) if self.max_queued and self.queued > self.max_queued else None
        future.add_done_callback(lambda _: self._withdraw(owner, (future, function)))
        if evicted is not None and evicted.set_running_or_notify_cancel():
            evicted.set_exception(
                RetryLaterError(
                    f"The server is busy: {self.max_queued} reads are waiting in its {self.name} lane "
                    "(max_queued_reads). Try again shortly, with fewer requests at once."
                )
            )
        return future

    def close(self) -> None:
        """Wait for the tasks that were submitted, and end the threads."""
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().put(None)
        for thread in self._threads:
            thread.join()

    def _start(self, task: _Task) -> None:
        if self._idle:
            inbox = self._idle.pop()
        else:
            inbox = SimpleQueue()
            thread = threading.Thread(target=self._work, args=(inbox,), name=f"read-{self.name}", daemon=True)
            thread.start()
            self._threads.append(thread)
        self.running += 1
        inbox.put(task)

    def _evict(self, newcomer: Hashable) -> Future[Any]:
        owner = max(self._queues, key=lambda owner: (len(self._queues[owner]), owner == newcomer))
        task = self._queues[owner][-1]
        self._remove(owner, task)
        return task[0]

    def _withdraw(self, owner: Hashable, task: _Task) -> None:
        if task[0].cancelled():
            with self._lock:
                if task in self._queues.get(owner, ()):
                    self._remove(owner, task)

    def _remove(self, owner: Hashable, task: _Task) -> None:
        self._queues[owner].remove(task)
        self.queued -= 1
        if not self._queues[owner]:
            del self._queues[owner]

    def _work(self, inbox: SimpleQueue[_Task | None]) -> None:
        while task := inbox.get():
            _run(*task)
            # An idle thread must not keep its last result alive.
            del task
            self._fill(inbox)

    def _fill(self, inbox: SimpleQueue[_Task | None]) -> None:
        with self._lock:
            if self._queues and self.running <= self.size:
                owner = next(iter(self._queues))
                queue = self._queues.pop(owner)
                inbox.put(queue.popleft())
                self.queued -= 1
                if queue:
                    self._queues[owner] = queue
                return
            self.running -= 1
            if self._is_closed:
                inbox.put(None)
            else:
                self._idle.append(inbox)


def _run(future: Future[Any], function: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
