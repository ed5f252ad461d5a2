"""Threads that miss the same entry share one load."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from promlake.common import cache as cache_module
from promlake.common.cache import Cache


def fetch(cache, load):
    with cache.loading("key") as shared:
        if shared is None:
            cache.put("key", shared := load(), 1)
        return shared


def test_threads_share_one_load(monkeypatch):
    monkeypatch.setattr(cache_module, "_LONGEST_WAIT_SECONDS", 30)
    cache, loads = Cache(10), []

    def load():
        loads.append(threading.get_ident())
        time.sleep(0.05)
        return "value"

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: fetch(cache, load), range(4))) == ["value"] * 4
    assert len(loads) == 1


def test_a_load_that_fails_or_hangs_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(cache_module, "_LONGEST_WAIT_SECONDS", 0.01)
    cache = Cache(10)
    with pytest.raises(ZeroDivisionError):
        fetch(cache, lambda: 1 / 0)
    with cache.loading("key"):
        assert fetch(cache, lambda: "value") == "value"
