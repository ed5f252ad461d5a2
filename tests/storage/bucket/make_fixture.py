"""Writes a bucket and a writer's disk in the current format: `python -m tests.storage.bucket.make_fixture`.

Once a version is released, `fixtures/format-N/` never changes.
"""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

from promlake.common import durable
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS
from promlake.storage.bucket.object_store.documents import Attachment
from promlake.storage.layout import FORMAT_VERSION, Layout
from tests.storage.bucket.support import hours_of, open_writer
from tests.storage.helpers import selectors, write

FIXTURES = Path(__file__).parent / "fixtures"
UPLOADED = {"a": hours_of("up", [0, 25]), "b": hours_of("up", [1], nodes=range(2, 4))}
ONLY_ON_DISK = hours_of("up", [26])


def make_fixture(folder):
    for name, samples in UPLOADED.items():
        with open_writer(folder / name, folder / "bucket", name) as store:
            write(store, samples + hours_of("deleted", [0, 1]))
            store.flush()
            store.maintain()
            store.delete_series(selectors("deleted"), MIN_TIME_MS, MAX_TIME_MS)  # It stays pending.
            if name == "a":
                write(store, ONLY_ON_DISK)
    shutil.rmtree(folder / "b")
    layout = Layout(folder / "a")
    replace(Attachment.read(layout), url="file:///elsewhere").write(layout)
    (layout.root / "lock").unlink()
    for path in sorted(folder.rglob("*"), reverse=True):
        durable.remove_if_empty(path)  # Git would not keep it.


if __name__ == "__main__":
    target = FIXTURES.absolute() / f"format-{FORMAT_VERSION}"
    if target.exists():
        sys.exit(f"{target} exists. A new format needs a new FORMAT_VERSION.")
    make_fixture(target)
