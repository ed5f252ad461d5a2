"""Every release opens the buckets of all earlier ones."""

import json
import shutil

import pytest

from promlake.storage.layout import FORMAT_VERSION
from tests.storage.bucket.make_fixture import FIXTURES, ONLY_ON_DISK, UPLOADED
from tests.storage.bucket.support import open_lake, open_writer
from tests.storage.helpers import keyed, read, read_glob


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_bucket_opens_whole(tmp_path, version):
    shutil.copytree(FIXTURES / f"format-{version}", tmp_path, dirs_exist_ok=True)
    bucket, uploaded = tmp_path / "bucket", UPLOADED["a"] + UPLOADED["b"]
    with open_lake(tmp_path / "query", bucket, "a", "b") as lake:
        assert read(lake) == keyed(uploaded)
    marker = json.loads((bucket / "promlake.json").read_text())
    assert marker["format"] == version
    with open_writer(tmp_path / "a", bucket, "a") as kept, open_writer(tmp_path / "b", bucket, "b") as empty:
        assert read(kept) == keyed(UPLOADED["a"] + ONLY_ON_DISK) and read(empty) == keyed(UPLOADED["b"])
        kept.flush()
        empty.flush()
    assert read_glob(bucket) == keyed(uploaded + ONLY_ON_DISK)
    assert json.loads((bucket / "promlake.json").read_text()) == marker | {"format": FORMAT_VERSION}
