"""Damaged and missing files give an error that names them, and never another answer."""

import random
import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest

from promlake.common.errors import IncompleteAnswerError, RetryLaterError
from promlake.common.units import DAY_MS, HOUR_MS
from promlake.query import Client, connect
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.query.sql.test_lake import query_node, writer
from tests.storage.bucket.support import files_in, start_together
from tests.storage.helpers import batch_of, read, series
from tests.support.forking import run_promlake
from tests.support.remote_write import STALE, Exemplar, Histogram, Metadata, Series, write
from tests.support.server import Server
from tests.support.waiting import wait_for

# 2024-03-10 00:00 UTC.
MIDNIGHT = 19792 * DAY_MS
FORMAT_1_BUCKET = Path(__file__).parents[2] / "storage/bucket/fixtures/format-1/bucket"
FIRST_HOUR = "date=2024-03-10/hour=00"
# Filters on each column make DuckDB heed the statistics.
EVERYTHING = """
    SELECT list(row ORDER BY row) FROM (
        SELECT r::VARCHAR AS row FROM samples r WHERE metric >= 'm' AND ts >= '2024-03-10' AND series_id > 0
        UNION ALL SELECT r::VARCHAR FROM histograms r
        UNION ALL SELECT r::VARCHAR FROM exemplars r
        UNION ALL SELECT r::VARCHAR FROM series r WHERE metric <= 'up')"""
OTHER_HOURS = [
    "SELECT count(*), max(labels['k']) FROM samples_between('2024-03-11', '2024-03-12')",
    "SELECT count(*), max(labels['k']) FROM samples WHERE date = '2024-03-11'",
]
FILES = {
    "samples": f"samples/{FIRST_HOUR}/*",
    "histograms": f"histograms/{FIRST_HOUR}/*",
    "exemplars": f"exemplars/{FIRST_HOUR}/*",
    "series": "series/date=2024-03-10/*",
    "recent": "recent/2024-03-10/*",
}


def fill(server):
    noise = random.Random(1)
    for start in (MIDNIGHT, MIDNIGHT + DAY_MS):
        sent = [
            Series(
                {"__name__": "m", "k": k},
                [(start + i * 15_000, noise.randrange(400) / 4 if i != 7 else STALE) for i in range(21)],
                exemplars=[Exemplar(start, 0.5, {"trace": k})],
            )
            for k in "abc"
        ]
        sent.append(Series({"__name__": "h"}, [(start, Histogram(count=3, sum=5, positive={0: 1, 2: 2}))]))
        write(server.url, sent, version=2)
    server.flush()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("damage") / "data"
    with Server(directory, "--retention", "0") as server:
        fill(server)
    with Store(directory, StoreSettings(retention="0"), background=False) as store:
        store.append([batch_of([(series("m", k="a"), MIDNIGHT + HOUR_MS + i, float(i)) for i in range(9)])])
        store.flush_head()
        return shutil.copytree(directory, directory.with_name("with_a_recent_file"))


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original, tmp_path / "data")


def answer(location, query=EVERYTHING):
    with connect(location) as connection:
        return connection.execute(query).fetchall()


def flipped(content, bit):
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    return changed


def damage_values(path):
    column = pq.read_metadata(path).row_group(0).column(3)
    path.write_bytes(
        flipped(path.read_bytes(), 8 * (column.data_page_offset + column.total_compressed_size - 3))
    )


def remove_indexes(directory, kind):
    """They also hold the labels, and are read in place of the series files."""
    for path in directory.glob("index/2024-03-10/*") if kind == "series" else ():
        path.unlink()


def assert_flips_are_noticed(location, path, count):
    right, content, errors = answer(location), path.read_bytes(), 0
    for bit in random.Random(2).sample(range(8 * len(content)), count):
        path.write_bytes(flipped(content, bit))
        try:
            assert answer(location) == right, bit
        except duckdb.Error as error:
            assert path.name in str(error), bit
            errors += 1
    assert errors > count / 2
    path.write_bytes(content)
    assert answer(location) == right


@pytest.mark.parametrize("kind", FILES)
def test_a_flipped_bit_gives_an_error_or_the_right_answer(directory, kind):
    remove_indexes(directory, kind)
    assert_flips_are_noticed(directory, next(directory.glob(FILES[kind])), 20)


@pytest.mark.parametrize("pattern", ["samples/*/*/*", "series/*/*"])
def test_a_bucket_of_format_1_is_protected_too(tmp_path, pattern):
    bucket = shutil.copytree(FORMAT_1_BUCKET, tmp_path / "bucket")
    path, right = sorted(bucket.glob(pattern))[0], None
    content = path.read_bytes()
    retired = [folder.name for folder in (bucket / "writers").iterdir()]
    for bit in [None, *random.Random(3).sample(range(32, 8 * len(content)), 10)]:
        path.write_bytes(content if bit is None else flipped(content, bit))
        with connect(bucket.as_uri(), retired_writers=retired) as connection:
            try:
                found = connection.execute(EVERYTHING).fetchall()
            except duckdb.Error as error:
                assert right and path.name in str(error)
            else:
                right = right or found
                assert found == right != [(None,)]


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda path: path.write_bytes(b"")], ids=["removed", "emptied"]
)
def test_a_lost_file_fails_only_the_queries_that_need_it(directory, kind, harm):
    path = next(directory.glob(FILES[kind]))
    right = answer(directory)
    harm(path)
    if kind == "series":
        assert answer(directory) == right
        remove_indexes(directory, kind)
    with connect(directory) as connection:
        with pytest.raises(duckdb.Error, match=path.name):
            connection.execute(EVERYTHING).fetchall()
        assert [connection.execute(query).fetchall() for query in OTHER_HOURS] == [[(60, "c")]] * 2


@pytest.mark.parametrize("folder", ["samples/date=2024-03-10", "samples", "series", "recent"])
def test_a_lost_folder_is_noticed(directory, folder):
    shutil.rmtree(directory / folder)
    remove_indexes(directory, folder)
    with pytest.raises(duckdb.Error, match=f"{folder}/.* missing"):
        answer(directory)


def test_an_hour_that_a_crash_left_between_two_renames_is_not_skipped(directory):
    (directory / "samples" / FIRST_HOUR).rename(directory / "staging/2024-03-10_samples_00_0a.displaced")
    with pytest.raises(duckdb.Error, match=r"hour=00/.* is missing"):
        answer(directory)


@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda path: path.write_bytes(flipped(path.read_bytes(), 999))]
)
def test_without_its_manifest_or_the_spare_a_day_is_not_given_as_whole(directory, harm):
    right = answer(directory)
    harm(directory / "manifests/2024-03-10.json")
    assert answer(directory) == right
    (directory / "spare/2024-03-10.json").write_text("{")
    with pytest.raises(duckdb.Error, match=r"manifests/2024-03-10\.json"):
        answer(directory)
    assert answer(directory, OTHER_HOURS[0]) == [(60, "c")]


def test_a_copy_of_the_public_folders_is_read_but_needs_its_series(directory, tmp_path):
    for folder in ("samples", "series"):
        shutil.copytree(directory / folder, tmp_path / "copy" / folder)
    query = "SELECT count(labels) FROM samples"
    assert answer(tmp_path / "copy", query) == [(120,)]
    next((tmp_path / "copy").glob(FILES["series"])).unlink()
    with pytest.raises(duckdb.Error, match=r"series/date=2024-03-10/.* is missing"):
        answer(tmp_path / "copy", query)


@pytest.mark.parametrize("kind", ["samples", "histograms", "exemplars", "series"])
def test_a_copied_file_repeats_no_rows_before_or_after_a_server_adopts_it(directory, kind):
    right, path = answer(directory), next(directory.glob(FILES[kind]))
    shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    assert answer(directory) == right
    with Store(directory, StoreSettings(retention="0"), background=False) as store:
        read(store)
    assert " copy" in (directory / "manifests/2024-03-10.json").read_text()
    assert answer(directory) == right


def assert_refused(server, query, path, kind=IncompleteAnswerError):
    for wanted in ("json", "csv"):
        reply = server.post("/api/v1/sql", {"query": query, "format": wanted})
        assert reply.status_code == 503 and path.name in reply.json()["error"], reply.text
    with Client(server.url) as client:
        with pytest.raises(kind, match=path.name):
            client.sql(query)
        assert [client.sql(other).rows() for other in OTHER_HOURS] == [[(60, "c")]] * 2


def test_every_form_fails_before_and_after_the_file_is_set_aside(directory, tmp_path):
    path, total = next(directory.glob(FILES["samples"])), "SELECT max(value) FROM samples"
    damage_values(path)
    with Server(directory, "--retention", "0") as server:
        assert_refused(server, total, path)
        with Client(server.url) as client, pytest.raises(IncompleteAnswerError, match=path.name):
            client.query("m", MIDNIGHT / 1000)
        wait_for(lambda: not path.exists())
        assert_refused(server, total, path)
        for source in (["-d", directory], ["-u", server.url]):
            for command in (["sql", total], ["query", "m", "--time", MIDNIGHT // 1000]):
                done = run_promlake(*command, *source, "-o", tmp_path / "out.csv")
                assert done.returncode == 3 and path.name in done.stderr, done.stderr
                assert not list(tmp_path.glob("*out.csv*"))


def test_damage_in_a_bucket_is_named_until_it_is_repaired(tmp_path):
    bucket, total = tmp_path / "bucket", "SELECT count(value), max(value) > 0 FROM samples"
    with ExitStack() as stack:
        a, query = start_together(
            stack, writer(tmp_path, bucket.as_uri(), "a"), query_node(tmp_path, bucket.as_uri())
        )
        fill(a)
        wait_for(lambda: not files_in(a.data_dir, "samples/*/*/*.parquet"))
        wait_for(lambda: Client(query.url, allow_partial=True).sql(total).rows() == [(120, True)])
        path = next(bucket.glob(FILES["samples"]))
        content = path.read_bytes()
        damage_values(path)
        for server in (a, query):
            assert_refused(server, total, path, RetryLaterError)
        with connect(bucket.as_uri()) as connection:
            with pytest.raises(duckdb.Error, match=re.escape(f"{path.name} is damaged")):
                connection.execute(total).fetchall()
            path.write_bytes(content[:100])
            with pytest.raises(duckdb.Error, match=path.name):
                connection.execute(total).fetchall()
            path.write_bytes(content)
            assert connection.execute(total).fetchall() == [(120, True)]


def test_damaged_metadata_is_read_from_its_spare(tmp_path):
    with Server(tmp_path, "--retention", "0") as server:
        write(
            server.url, [Series({"__name__": "m"}, [(1, 1)], metadata=Metadata("gauge", "", ""))], version=2
        )
        server.flush()
    (tmp_path / "state/metadata.json").write_text("{")
    assert answer(tmp_path, "SELECT metric, type FROM metadata") == [("m", "gauge")]
