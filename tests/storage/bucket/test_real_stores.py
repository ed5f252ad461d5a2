"""What promlake needs of a store, against MinIO and Azurite."""

import random
import shutil
import zlib

import pytest

from promlake.common.errors import DataDirectoryError, RetryLaterError
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS
from promlake.query.sql.connection import connect
from promlake.storage.bucket.object_store.bucket import PIECE_BYTES, Bucket, BucketError, LostRaceError
from promlake.storage.bucket.query_node.merged_store import MergedStore
from promlake.storage.bucket.settings import BucketSettings
from tests.storage.bucket.make_fixture import FIXTURES, UPLOADED
from tests.storage.bucket.support import files_in, hours_of
from tests.storage.helpers import keyed, open_store, read, selectors, write
from tests.support.azurite import Azurite
from tests.support.peers import Minio


@pytest.fixture(scope="module", params=[Minio, Azurite])
def server(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("store")) as server:
        yield server


@pytest.fixture
def settings(server, tmp_path, monkeypatch):
    for name, value in server.client_environment.items():
        monkeypatch.setenv(name, value)
    return BucketSettings(object_store=server.bucket_url(tmp_path.name), object_cache_size=0)


def test_of_two_conditional_writes_the_second_loses(settings):
    opened = Bucket(settings)
    opened.create("key", b"nobody")
    with pytest.raises(LostRaceError):
        opened.create("key", b"late")
    _, version = opened.get_versioned("key")
    opened.update("key", b"first", version)
    with pytest.raises(LostRaceError):
        opened.update("key", b"second", version)
    assert opened.get("key") == b"first"


def test_a_file_of_several_pieces_is_uploaded_moved_and_deleted(settings, tmp_path):
    opened, content = Bucket(settings), random.Random(0).randbytes(PIECE_BYTES + 100)
    (tmp_path / "file").write_bytes(content)
    opened.upload("a/date=1/file", tmp_path / "file", zlib.crc32(content), lambda: None)
    for _ in range(2):  # A crash makes a writer repeat either step.
        opened.move("a/date=1/file", "b/file", lambda: None)
    assert opened.keys("a") == [] and opened.get_range("b/file", 5, 9) == content[5:9]
    for _ in range(2):
        opened.delete("b/file")
    assert opened.keys("b") == []


def test_a_writer_rewrites_deletes_and_is_replaced(settings, tmp_path):
    kept, late = hours_of("up", [0, 25]), hours_of("up", [0], nodes=[7])
    with open_store(tmp_path / "first", lake=settings) as first:
        for samples in (kept + hours_of("secret", [0]), late):
            write(first, samples)
            first.flush()
        first.delete_series(selectors("secret"), MIN_TIME_MS, MAX_TIME_MS)
        first.clean_tombstones()
        first.maintain()
        assert not files_in(first.directory, "samples/*/*/*.parquet")
        assert read(first) == keyed(kept + late)
        assert connect(first.directory).sql("SELECT count(*) FROM samples").fetchall() == [
            (len(kept + late),)
        ]
        assert len(Bucket(settings).keys("samples")) == 2
        with open_store(tmp_path / "second", lake=settings) as second:
            assert read(second) == keyed(kept + late)
            with pytest.raises(RetryLaterError, match="Another server"):
                first.flush()


def test_a_bucket_of_the_first_format_opens_whole(settings, tmp_path):
    shutil.copytree(FIXTURES / "format-1/bucket", tmp_path / "old")
    opened = Bucket(settings)
    for path in filter(lambda path: path.is_file(), (tmp_path / "old").rglob("*")):
        opened.put(str(path.relative_to(tmp_path / "old")), path.read_bytes())
    with MergedStore(settings.model_copy(update={"retired_writers": ("a", "b")}), tmp_path / "query") as lake:
        assert read(lake) == keyed(UPLOADED["a"] + UPLOADED["b"])


def test_a_wrong_key_is_named_in_the_stores_words(settings, server, tmp_path, monkeypatch):
    monkeypatch.setenv(list(server.client_environment)[-1], "d3Jvbmc=")
    with pytest.raises(
        DataDirectoryError, match=r"403 Forbidden: (SignatureDoesNotMatch|AuthorizationFailure): "
    ):
        open_store(tmp_path / "data", lake=settings)


def test_a_bucket_that_does_not_exist_is_named(settings):
    absent = settings.model_copy(update={"object_store": settings.object_store.replace("metrics", "absent")})
    with pytest.raises(BucketError, match="no such bucket"):
        Bucket(absent).create("key", b"")
