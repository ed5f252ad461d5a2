"""A long history keeps no files open, and running out of them is not damage."""

import errno
import os
import resource
from contextlib import contextmanager

import pyarrow as pa
import pytest

from promlake.common.errors import DamagedFileError, RetryLaterError
from promlake.common.units import DAY_MS, MAX_TIME_MS, MIN_TIME_MS
from promlake.storage.index import series_files
from promlake.storage.maintenance.check import check
from promlake.storage.parquet.columns import reporting_damage
from tests.storage.helpers import MIDNIGHT_MS, keyed, open_store, read, series, write

SAMPLES = [(series("up", day=day), MIDNIGHT_MS + day * DAY_MS, 1.0) for day in range(30)]


@contextmanager
def spare_descriptors(count):
    limits, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 50, limits[1]))
    try:
        with pytest.raises(OSError, match="Too many open files"):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(taken.pop())
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    with open_store(directory := tmp_path_factory.mktemp("history")) as store:
        write(store, SAMPLES)
        store.flush()
        assert read(store) == keyed(SAMPLES)
    return directory


@pytest.mark.parametrize("is_mapped", [True, False])
def test_all_of_it_is_read_with_a_few_descriptors(history, monkeypatch, is_mapped):
    monkeypatch.setattr(series_files, "LEAST_MAPPED_BYTES", 0 if is_mapped else 2**30)
    with open_store(history) as store, spare_descriptors(10):
        with store.reader() as reader:
            assert reader.label_names([], MIN_TIME_MS, MAX_TIME_MS) == ["__name__", "day"]
        assert read(store) == keyed(SAMPLES)
        assert check(history / "snapshots" / store.snapshot()).problems == []
        store.maintain()


@pytest.mark.parametrize("has_indexes", [True, False])
def test_running_out_of_descriptors_sets_nothing_aside(history, has_indexes):
    with open_store(history) as store:
        if has_indexes:
            with store.reader() as reader:
                reader.select([], MIN_TIME_MS, MAX_TIME_MS)
        with spare_descriptors(0), pytest.raises((OSError, RetryLaterError), match="Too many open files"):
            read(store)
        assert read(store) == keyed(SAMPLES)
    assert check(history).quarantined == []


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EMFILE, "Too many open files"),
        OSError("ZSTD decompression failed: Allocation error : not enough memory"),
        OSError("Couldn't deserialize thrift: std::bad_alloc"),
        pa.ArrowException("Unknown error: Failed to launch worker thread: Resource temporarily unavailable"),
        pa.ArrowMemoryError("malloc of size 64 failed"),
    ],
)
def test_a_shortage_is_not_damage(error):
    with pytest.raises((OSError, MemoryError)), reporting_damage("file"):
        raise error


def test_a_mapped_index_is_verified(history, tmp_path, monkeypatch):
    monkeypatch.setattr(series_files, "LEAST_MAPPED_BYTES", 0)
    content = next(history.glob("index/*/*.index")).read_bytes()
    (tmp_path / "a.index").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(DamagedFileError):
        series_files.read_index(tmp_path / "a.index", 0)
