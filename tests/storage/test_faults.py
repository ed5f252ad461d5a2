"""Damaged files and failing disks."""

import contextlib
import errno
import itertools
import os
import random
import shutil

import numpy as np
import orjson
import pytest
from prometheus_client import CollectorRegistry

from promlake.common import durable
from promlake.common.errors import DamagedFileError, DataDirectoryError, RetryLaterError
from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS
from promlake.storage.index.series_files import read_series_parquet
from promlake.storage.maintenance.check import check
from promlake.storage.receipts import Receipt, receipt_path
from promlake.storage.write import flush
from tests.storage.helpers import (
    MIDNIGHT_MS,
    keyed,
    listed,
    metric_value,
    open_beside,
    open_store,
    read,
    read_from,
    read_glob,
    series,
    write,
)
from tests.support.waiting import wait_for


def scrape(hour, pods=range(4)):
    return [(series("m", pod=pod), MIDNIGHT_MS + hour * HOUR_MS, hour + pod / 10) for pod in pods]


def flip_bit(path, position, bit=0):
    content = bytearray(path.read_bytes())
    content[position] ^= 1 << bit
    path.write_bytes(content)


def contents(directory):
    return {
        path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != "lock"
    }


def read_with_warnings(store, start_ms=MIN_TIME_MS, end_ms=MAX_TIME_MS):
    with store.reader() as reader:
        return read_from(reader, "", start_ms, end_ms), reader.warnings


@pytest.fixture
def logged(tmp_path):
    """Three scrapes in one log file, and its size after each."""
    sizes = []
    with open_store(tmp_path / "data") as store:
        for hour in range(3):
            write(store, scrape(hour))
            (path,) = (tmp_path / "data/log").iterdir()
            sizes.append(path.stat().st_size)
    return path, sizes


@pytest.fixture
def sealed(tmp_path):
    samples = scrape(0) + scrape(1) + scrape(2, range(6))
    with open_store(tmp_path) as store:
        write(store, samples)
        store.flush()
    return keyed(samples)


@pytest.mark.parametrize("tail", ["in header", "in body", "zeros", "noise"])
def test_a_torn_tail_is_cut_and_reported(logged, caplog, tail):
    (path, sizes), registry = logged, CollectorRegistry()
    whole = path.read_bytes()
    endings = {
        "in header": whole[sizes[1] : sizes[1] + 10],
        "in body": whole[sizes[1] : -1],
        "zeros": bytes(4096),
        "noise": random.Random(1).randbytes(100),
    }
    path.write_bytes(whole[: sizes[1]] + endings[tail])
    receipt_path(path).write_bytes(Receipt(sizes[1]).encode(int(path.stem)))  # As before the last write.
    with open_store(path.parents[1], registry=registry) as store:
        assert read_with_warnings(store) == (keyed(scrape(0) + scrape(1)), [])
        write(store, scrape(3))
    assert "torn tail" in caplog.text and metric_value(registry, "log_torn_tails_total") == 1
    assert path.stat().st_size == sizes[1]
    with open_store(path.parents[1]) as store:
        assert read(store) == keyed(scrape(0) + scrape(1) + scrape(3))


def test_an_empty_log_file_is_reported_and_goes(logged, caplog):
    path, _ = logged
    path.with_stem(f"{int(path.stem) + 1:016d}").touch()
    with open_store(path.parents[1]) as store:
        store.flush_head()
        assert len(read(store)) == 12
    assert "is empty" in caplog.text and not list(path.parent.iterdir())


def test_any_flipped_bit_in_the_log_costs_at_most_its_own_write(logged, tmp_path):
    (path, sizes), rng = logged, random.Random(2)
    for position in [
        *range(0, sizes[0], sizes[0] // 8),
        *range(sizes[0], sizes[0] + 44, 3),
        *range(sizes[1], sizes[1] + 44, 3),
        *rng.sample(range(sizes[2]), 20),
    ]:
        copy = shutil.copytree(path.parents[1], tmp_path / "copy")
        flip_bit(copy / "log" / path.name, position, rng.randrange(8))
        damaged = (copy / "log" / path.name).read_bytes()
        assert check(copy).problems
        lost_hour = sum(position >= size for size in sizes)
        with open_store(copy) as store:
            store.flush()
        with open_store(copy) as store:
            found, warnings = read_with_warnings(store)
        others = keyed([sample for hour in range(3) if hour != lost_hour for sample in scrape(hour)])
        if found == others:
            assert "may be incomplete" in warnings[0]
        else:  # The bit was in one of the two copies of the series.
            assert lost_hour == 0 and found == others | keyed(scrape(0))
        assert damaged in contents(copy / "quarantine").values()
        shutil.rmtree(copy)


@pytest.mark.parametrize("fault", ["truncated", "emptied", "flipped", "removed"])
def test_a_damaged_file_is_set_aside_and_the_rest_is_served(tmp_path, sealed, fault):
    (path,) = tmp_path.glob("samples/*/hour=01/*")
    {
        "truncated": lambda: os.truncate(path, path.stat().st_size // 2),
        "emptied": lambda: os.truncate(path, 0),
        "flipped": lambda: flip_bit(path, 200),
        "removed": path.unlink,
    }[fault]()
    damaged = contents(path.parent)
    assert path.name in check(tmp_path).problems[0]
    rest = {key: value for key, value in sealed.items() if key not in keyed(scrape(1))}
    for _ in range(2):
        with open_store(tmp_path) as store:
            found, (warning,) = read_with_warnings(store)
            assert found == rest and path.name in warning
            assert read_with_warnings(store, MIDNIGHT_MS, MIDNIGHT_MS + 1) == (keyed(scrape(0)), [])
    assert read_glob(tmp_path) == rest and set(damaged.values()) <= set(
        contents(tmp_path / "quarantine").values()
    )
    with open_store(tmp_path) as store:
        write(store, scrape(1))
        shutil.rmtree(tmp_path / "quarantine")
        store.flush()
        store.maintain()
        assert read_with_warnings(store) == (sealed, [])


def test_a_flipped_bit_in_a_large_file_never_changes_an_answer_in_silence(tmp_path, monkeypatch):
    monkeypatch.setattr("promlake.storage.parquet.parts.CHECKED_WHOLE_BYTES", 0)
    with open_store(tmp_path / "data") as store:
        write(store, samples := scrape(0, range(40)))
        store.flush()
    rng = random.Random(3)
    for _ in range(60):
        copy = shutil.copytree(tmp_path / "data", tmp_path / "copy")
        (path,) = copy.glob("samples/*/*/*")
        flip_bit(path, rng.randrange(path.stat().st_size // 2), rng.randrange(8))
        assert check(copy).problems
        with open_store(copy) as store:
            found, warnings = read_with_warnings(store)
        assert (not found and warnings) or found == keyed(samples)
        shutil.rmtree(copy)


def test_compaction_carries_on_past_a_damaged_input(tmp_path, sealed):
    with open_store(tmp_path) as store:
        for pod in (7, 8):
            write(store, scrape(1, [pod]))
            store.flush_head()
        os.truncate(min(tmp_path.glob("recent/*/*")), 50)
        store.flush()
        found, warnings = read_with_warnings(store)
    assert found == read_glob(tmp_path) == sealed | keyed(scrape(1, [8])) and len(warnings) == 1


@pytest.mark.parametrize(
    "pattern", ["manifests/*", "index/*/*.index", "index/*/*.hours", "series/*/*", "state/store.json"]
)
@pytest.mark.parametrize("fault", ["flipped", "removed"])
@pytest.mark.parametrize("healer", ["server", "repair"])
def test_what_is_derived_is_rebuilt(tmp_path, sealed, pattern, fault, healer):
    (path,) = tmp_path.glob(pattern)
    flip_bit(path, path.stat().st_size // 3) if fault == "flipped" else path.unlink()
    before = contents(tmp_path)
    is_noticed = bool(check(tmp_path).problems)
    assert contents(tmp_path) == before and is_noticed
    if healer == "repair":
        report = check(tmp_path, repair=True)
        assert not report.problems and report.repaired
    with open_store(tmp_path) as store:
        assert read_with_warnings(store) == (sealed, [])
        if healer == "repair":
            assert len(listed(store, "", MIDNIGHT_MS, MIDNIGHT_MS)) == 4
        write(store, scrape(3))
        store.flush()
    assert read_glob(tmp_path) == sealed | keyed(scrape(3))
    if fault == "flipped":
        assert before[path] in contents(tmp_path / "quarantine").values()


def test_losing_a_series_file_and_its_index_gives_a_warning(tmp_path, sealed):
    for path in [*tmp_path.glob("series/*/*"), *tmp_path.glob("index/*/*")]:
        flip_bit(path, -1 if path.suffix == ".parquet" else 30)  # Many of a Parquet file's bits are not read.
    with open_store(tmp_path) as store:
        write(store, scrape(3))
        store.flush()
        found, warnings = read_with_warnings(store)
    assert found == keyed(scrape(3)) and warnings


def test_a_series_file_with_any_bit_flipped_gives_the_same_series_or_none(tmp_path, sealed):
    def series_in(path):
        segment = read_series_parquet(path, MIDNIGHT_MS // DAY_MS)
        return segment.ids.tolist(), segment.labels(np.arange(len(segment))).to_dicts()

    (path,) = tmp_path.glob("series/*/*")
    whole, refused = series_in(path), 0
    for position, bit in itertools.product(range(path.stat().st_size), (2, 5)):
        flip_bit(path, position, bit)
        try:
            assert series_in(path) == whole, (position, bit)
        except DamagedFileError:
            refused += 1
        flip_bit(path, position, bit)
    assert refused > 1000


def test_a_failed_fsync_is_never_acknowledged(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with open_store(tmp_path) as store:
        write(store, scrape(0))
        with monkeypatch.context() as patch:
            patch.setattr(os, "fdatasync", fail, raising=False)
            patch.setattr(os, "fsync", fail)
            for hour in (1, 2):
                with pytest.raises(RetryLaterError, match="not stored: Input/output error"):
                    write(store, scrape(hour, range(9)))
            assert read(store) == keyed(scrape(0)) and len(listed(store)) == 4
        write(store, scrape(1, range(9)))
    with open_store(tmp_path) as store:
        assert read_with_warnings(store) == (keyed(scrape(0) + scrape(1, range(9))), [])


@pytest.mark.parametrize("operation", ["fsync", "replace", "mkdir", "link"])
def test_any_one_failure_in_a_flush_loses_nothing(tmp_path, monkeypatch, operation):
    real = getattr(os, operation)
    for failing_call in range(1, 100):
        calls = 0

        def flaky(*arguments, failing_call=failing_call, **options):
            nonlocal calls
            calls += 1
            if calls == failing_call:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*arguments, **options)

        directory, samples = tmp_path / str(failing_call), scrape(0) + scrape(0, range(6)) + scrape(1)
        with open_store(directory) as store:
            write(store, samples[:4])
            store.flush()
            write(store, samples[4:])
            with monkeypatch.context() as patch, contextlib.suppress(RetryLaterError):
                patch.setattr(os, operation, flaky)
                store.flush()
            assert read_with_warnings(store) == (keyed(samples), [])
            store.flush()
        assert read_glob(directory) == keyed(samples) and not check(directory).problems
        if calls < failing_call:
            return
    pytest.fail("a flush makes more calls than were tried")


def test_a_failing_flush_is_reported_and_retried_while_the_log_stays_bounded(tmp_path, monkeypatch, caplog):
    registry = CollectorRegistry()
    monkeypatch.setattr("promlake.storage.write.writer.MOST_WAIT_FOR_FLUSH_SECONDS", 0.1)
    with open_store(tmp_path, background=True, head_samples=4, registry=registry) as store:
        with monkeypatch.context() as patch:
            patch.setattr(flush, "assemble", lambda *arguments: 1 / 0)
            write(store, scrape(0))
            write(store, scrape(1) + scrape(2))
            with pytest.raises(RetryLaterError, match="faster than they can be written"):
                write(store, scrape(3))
            wait_for(lambda: metric_value(registry, "background_task_failures_total", task="flush"))
        wait_for(lambda: metric_value(registry, "head_rows") == 0)
        write(store, scrape(3))
        assert read(store) == keyed(scrape(0) + scrape(1) + scrape(2) + scrape(3))
    assert "flush failed, and is retried" in caplog.text


@pytest.mark.parametrize("newer", ["promlake.json", "state/store.json"])
def test_a_newer_format_is_refused_untouched(tmp_path, sealed, newer):
    (tmp_path / "staging/2026-03-02_work_0").mkdir()
    if newer == "promlake.json":
        (tmp_path / newer).write_bytes(orjson.dumps({"format": 99}))
    else:
        durable.write_document(tmp_path / newer, "store", 99, {})
    before = contents(tmp_path)
    with pytest.raises(DataDirectoryError, match=r"format version 99.*upgrade promlake"):
        open_store(tmp_path)
    assert contents(tmp_path) == before and (tmp_path / "staging/2026-03-02_work_0").exists()


def test_someone_elses_files_are_left_alone(tmp_path):
    (tmp_path / "staging").mkdir()
    (tmp_path / "staging/notes.txt").write_text("mine")
    with pytest.raises(DataDirectoryError, match="not a promlake data directory"):
        open_store(tmp_path)
    assert (tmp_path / "staging/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("pattern", ["samples/*/hour=01/*", "manifests/*", "index/*/*.index", "series/*/*"])
def test_a_query_reports_damage_and_leaves_the_repair_to_maintenance(tmp_path, sealed, pattern):
    def data():
        return {
            path: content for path, content in contents(tmp_path).items() if "quarantine" not in path.parts
        }

    (path,) = tmp_path.glob(pattern)
    flip_bit(path, 200)
    with open_store(tmp_path) as store:
        before = data()
        answer = read_with_warnings(store)
        assert bool(answer[1]) == pattern.startswith("samples")
        assert data() == before and check(tmp_path).problems
        store.maintain()
        assert read_with_warnings(store) == answer and not check(tmp_path).problems
    assert before[path] in contents(tmp_path / "quarantine").values()


def test_a_reader_beside_the_server_changes_nothing(tmp_path, sealed):
    with open_store(tmp_path) as store:
        write(store, scrape(3))
    for pattern in ("samples/*/hour=01/*", "manifests/*", "index/*/*", "state/store.json"):
        for path in tmp_path.glob(pattern):
            flip_bit(path, 20)
    with next(tmp_path.glob("log/*")).open("ab") as log:
        log.write(b"torn")
    before = contents(tmp_path)
    with open_beside(tmp_path) as beside:
        assert read(beside).keys() >= keyed(scrape(0) + scrape(3)).keys()
    assert contents(tmp_path) == before
