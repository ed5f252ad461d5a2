import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from promlake.common.cache import Cache, CacheBudget


def fetch(cache, load, wait_seconds=0.01):
    with cache.loading("key", wait_seconds) as shared:
        if shared is None:
            cache.put("key", shared := load(), 1)
        return shared


def test_threads_share_one_load():
    cache, loads = Cache(10), []

    def load():
        loads.append(threading.get_ident())
        time.sleep(0.05)  # A load that is slow.
        return "value"

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: fetch(cache, load, 30), range(4))) == ["value"] * 4
    assert len(loads) == 1


def test_a_load_that_fails_or_hangs_holds_up_no_other():
    cache = Cache(10)
    with pytest.raises(ZeroDivisionError):
        fetch(cache, lambda: 1 / 0)
    with cache.loading("key"):
        assert fetch(cache, lambda: "value") == "value"


def test_caches_share_a_budget_but_not_their_keys():
    budget = CacheBudget(8)
    kept, first, second = Cache(budget, protected=True), Cache(budget), Cache(budget)
    kept.put("key", "kept", 2)
    first.put("key", "first", 3)
    second.put("key", "second", 3)
    assert [cache.get("key") for cache in (kept, first, second)] == ["kept", "first", "second"]
    second.put("other", "second", 3)
    assert [cache.get("key") for cache in (kept, first, second)] == ["kept", None, "second"]
