"""A backup must hold all that was acknowledged before it, and nothing may spoil the last good one."""

import itertools
import os
import re
import shutil
from contextlib import suppress

import pytest

from promlake.common.errors import BadInputError, DamagedFileError, DataDirectoryError
from promlake.common.units import DAY_MS, HOUR_MS, MIN_TIME_MS, MINUTE_MS, now_ms
from promlake.storage.backup.archive import Archive
from promlake.storage.backup.create import back_up
from promlake.storage.backup.folder import Folder
from promlake.storage.backup.restore import restore
from promlake.storage.layout import Layout
from promlake.storage.maintenance.backup_snapshot import answer_backups, borrowed_snapshot, sole_backup
from promlake.storage.maintenance.check import check
from tests.storage.helpers import MIDNIGHT_MS, keyed, open_beside, open_store, read, selectors, series, write
from tests.storage.stored_rollups import public_rollups, summary
from tests.support import remote_write
from tests.support.forking import run_promlake
from tests.support.peers import Minio
from tests.support.server import Server


def hour_of(hour, start_ms=MIDNIGHT_MS):
    times_ms = range(start_ms + hour * HOUR_MS + 1, start_ms + (hour + 1) * HOUR_MS, 10 * MINUTE_MS)
    return [(series("up", node=node), ts_ms, ts_ms % 97) for node in range(3) for ts_ms in times_ms]


FIRST, SECOND = hour_of(-1) + hour_of(0), hour_of(1)
_numbers = itertools.count()


@pytest.fixture
def data(tmp_path):
    with open_store(tmp_path / "data") as store:
        write(store, FIRST)
        store.flush()
    return tmp_path / "data"


@pytest.fixture
def archive(tmp_path):
    return Archive(Folder(tmp_path / "backups"))


def add(data, samples):
    with open_store(data) as store:
        write(store, samples)


def restored(archive, name=None):
    directory = archive.objects.root.with_name(f"restored-{next(_numbers)}")
    restore(archive, directory, name)
    with open_store(directory) as store:
        found = read(store)
    assert check(directory).problems == check(directory).quarantined == []
    return found


def flip_a_bit(path):
    status, content = path.stat(), bytearray(path.read_bytes())
    content[20] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture(params=["folder", "minio"])
def place(request, tmp_path):
    if request.param == "folder":
        yield tmp_path / "my backups", {}
    else:
        with Minio(tmp_path / "minio") as minio:
            yield minio.bucket_url("backups"), minio.client_environment


def test_a_running_server_is_backed_up_with_its_log_and_restored(tmp_path, place):
    def promlake(command, directory):
        run = run_promlake(command, place[0], "--data-dir", directory, env=place[1])
        assert run.returncode == 0, run.stderr
        return run.stdout

    def send(samples):
        remote_write.write(server.url, [(dict(labels), [(ts_ms, value)]) for labels, ts_ms, value in samples])

    start_ms, data, new = (now_ms() // HOUR_MS - 4) * HOUR_MS, tmp_path / "data", tmp_path / "new"
    sealed, logged, afterwards = (hour_of(hour, start_ms) for hour in range(3))
    with Server(data) as server:
        send(sealed)
        server.flush()
        promlake("backup", data)
        send(logged)
        files, copied = re.search(r"has (\d+) files.*\n.*verified (\d+)", promlake("backup", data)).groups()
        assert 0 < int(copied) < int(files)
        send(afterwards)
        assert not [*data.glob("snapshots/*"), *data.glob("*.request")]
    assert "Restored backup 000002" in promlake("restore", new)
    with Server(new) as server:
        assert server.query("sum(count_over_time(up[1d]))")["result"][0]["value"][1] == "36"
        assert "holds 3 backup(s)" in promlake("backup", new)
    with open_beside(new) as store:
        assert read(store) == keyed(sealed + logged)


def test_a_stopped_server_is_backed_up_with_its_log_and_its_deletes(data, archive):
    with open_store(data) as store:
        store.delete_series(selectors('up{node="1"}'), MIN_TIME_MS, MIDNIGHT_MS + HOUR_MS)
        write(store, SECOND)
        expected = read(store)
    assert any(file.path.startswith("log/") for file in back_up(data, archive, 1).copied)
    assert restored(archive) == expected and len(expected) == 42


def test_a_change_that_a_crash_cut_short_is_not_taken_for_a_loss(data, archive):
    add(data, hour_of(0, MIDNIGHT_MS + 5))
    with open_store(data) as store:
        store.flush_head()
        stale = {path: path.read_bytes() for path in [*data.glob("manifests/*"), *data.glob("spare/2*")]}
        store.flush()
        expected = read(store)
    for path, content in stale.items():
        path.write_bytes(content)
        (data / "staging" / f"{path.stem}_samples_00_0").mkdir(exist_ok=True)
    back_up(data, archive, 1)
    assert restored(archive) == expected


def test_rollups_that_outlived_their_samples_are_in_it(tmp_path, archive, clock):
    clock.set(MIDNIGHT_MS + 3 * HOUR_MS)
    with open_store(tmp_path / "data", retention="1d", rollup_retention="10d") as store:
        write(store, FIRST)
        store.flush()
        clock.let_pass(3 * DAY_MS)
        store.maintain()
        assert not read(store)
    back_up(tmp_path / "data", archive, 1)
    restore(archive, tmp_path / "new")
    assert public_rollups(tmp_path / "new") == summary(keyed(FIRST))


def test_only_new_files_are_copied_and_only_the_kept_backups_take_room(data, archive):
    first = back_up(data, archive, 2)
    assert first.copied == first.backup.files and back_up(data, archive, 2).copied == []
    with open_store(data) as store:
        store.delete_series(selectors("up"), MIN_TIME_MS, MIDNIGHT_MS)
        store.clean_tombstones()
    third = back_up(data, archive, 2)
    assert archive.names() == third.kept and [name[:6] for name in third.kept] == ["000002", "000003"]
    assert restored(archive, third.kept[0]) == keyed(FIRST) and restored(archive) == keyed(hour_of(0))
    last = back_up(data, archive, 1).backup
    assert set(archive.objects.keys("files")) == {file.key for file in last.files}


class Failing(Folder):
    """From its nth change on."""

    def __init__(self, root, changes):
        super().__init__(root)
        allowed = iter(range(changes))

        def counted(change):
            def run(*arguments):
                if next(allowed, None) is None:
                    raise OSError("cut short")
                change(*arguments)

            return run

        self.put, self.upload, self.delete = map(counted, (self.put, self.upload, self.delete))


def test_an_interruption_at_any_step_leaves_a_whole_backup(tmp_path, data, archive):
    back_up(data, archive, 1)
    with open_store(data) as store:
        write(store, SECOND)
        store.flush()
    outcomes = []
    for changes in itertools.count():
        copy = Archive(Folder(shutil.copytree(archive.objects.root, tmp_path / f"copy-{changes}")))
        with suppress(OSError):
            back_up(data, Archive(Failing(copy.objects.root, changes)), 1)
            break
        outcomes.append([keyed(FIRST), keyed(FIRST + SECOND)].index(restored(copy)))
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}
    assert not [*data.glob("snapshots/*")]


@pytest.mark.parametrize("harm", [flip_a_bit, os.unlink])
def test_a_damaged_directory_pushes_out_no_backup(data, archive, harm):
    back_up(data, archive, 1)
    with open_store(data) as store:
        write(store, SECOND)
        store.flush()
    (path,) = data.glob("samples/*/hour=01/*")
    harm(path)
    with pytest.raises(DamagedFileError, match=f"No backup was made.*{path.name}"):
        back_up(data, archive, 1)
    assert restored(archive) == keyed(FIRST)


@pytest.mark.parametrize(("harm", "verify"), [(flip_a_bit, True), (os.unlink, False)])
def test_a_damaged_copy_fails_the_restore_until_a_backup_mends_it(tmp_path, data, archive, harm, verify):
    back_up(data, archive, 2)
    (path,) = archive.objects.root.glob("files/samples/*/hour=00/*")
    harm(path)
    with pytest.raises(DamagedFileError, match=f"000001.* is damaged.*{path.name}"):
        restore(archive, tmp_path / "new")
    with pytest.raises(DataDirectoryError, match="only a part of the backup 000001"):
        open_store(tmp_path / "new")
    add(data, SECOND)
    back_up(data, archive, 2, verify=verify)
    assert restore(archive, tmp_path / "new").name.startswith("000001")
    with open_store(tmp_path / "new") as store:
        assert read(store) == keyed(FIRST)


def test_a_damaged_list_stops_no_later_backup(data, archive):
    back_up(data, archive, 2)
    flip_a_bit(*archive.objects.root.glob("backups/*"))
    assert back_up(data, archive, 2).kept == archive.names() and restored(archive) == keyed(FIRST)


def test_what_would_lose_files_is_refused(tmp_path, data, archive):
    back_up(data, archive, 1)
    open_store(tmp_path / "empty").close()
    with pytest.raises(BadInputError, match="another data directory"):
        back_up(tmp_path / "empty", archive, 1)
    with pytest.raises(BadInputError, match="is not empty"):
        restore(archive, data)
    with pytest.raises(BadInputError, match="inside the data directory"):
        back_up(data, Archive(Folder(data / "backups")), 1)
    with sole_backup(Layout(data)), pytest.raises(DataDirectoryError, match="Another backup"):
        back_up(data, archive, 1)
    (home := Folder(tmp_path / "home")).put("files/thesis", b"mine")
    with pytest.raises(BadInputError, match="has other files"):
        back_up(data, Archive(home), 1)
    backup = archive.read(*archive.names())
    archive.write(backup._replace(files=[*backup.files, backup.files[0]._replace(path="../outside")]))
    with pytest.raises(DamagedFileError, match="not in a data directory"):
        restore(archive, tmp_path / "new")


def test_the_server_frees_the_snapshot_of_a_backup_that_died(data):
    layout = Layout(data)
    with sole_backup(layout):
        abandoned = borrowed_snapshot(layout)
        snapshot = abandoned.__enter__()
        answer_backups(layout, pytest.fail)
        assert snapshot.exists()
    answer_backups(layout, pytest.fail)
    assert not snapshot.exists() and not [*data.glob("*.request")]
