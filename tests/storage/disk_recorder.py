"""Records what a folder would hold if the process died, or the power failed, before each file operation."""

import os
import stat
from pathlib import Path

from promlake.common import durable

_OPERATIONS = ["fsync", "fdatasync", "pwrite", "replace", "link", "unlink", "rmdir", "mkdir", "ftruncate"]


class DiskRecorder:
    """An image maps each relative path to its bytes, or to None for a folder.

    After a power cut, a file has the bytes, and a folder the entries, that it had when it was last synced.
    """

    def __init__(self, root, monkeypatch, on_image):
        self._root = root
        self._on_image = on_image
        self._synced = {}
        self._held = {}  # Open descriptors keep inode numbers from being used again.
        self._monkeypatch = monkeypatch

    def __enter__(self):
        for path in [self._root, *self._root.rglob("*")]:
            self._note_synced(path)
        self._patches = self._monkeypatch.context()
        patch = self._patches.__enter__()
        for name in _OPERATIONS:
            patch.setattr(os, name, self._watching(getattr(os, name), name.endswith("sync")))
        patch.setattr(durable, "exchange_atomically", self._watching(durable.exchange_atomically, False))
        return self

    def __exit__(self, *exception):
        self._patches.__exit__(*exception)
        for descriptor in self._held.values():
            os.close(descriptor)

    def images(self):
        """If the process died now, and if the power failed now."""
        paths = self._root.rglob("*")
        killed = {
            path.relative_to(self._root): None if path.is_dir() else path.read_bytes() for path in paths
        }
        return [killed, dict(self._durable_entries(self._root.stat().st_ino, Path()))]

    def _watching(self, operation, is_sync):
        def watched(*arguments, **options):
            for image in self.images():
                self._on_image(image)
            outcome = operation(*arguments, **options)
            if is_sync:
                self._note_synced(Path(f"/proc/self/fd/{arguments[0]}"))
            return outcome

        return watched

    def _note_synced(self, path):
        inode, is_folder = self._hold(path)
        content = (
            {entry.name: self._hold(entry) for entry in path.iterdir()} if is_folder else path.read_bytes()
        )
        self._synced[inode] = content

    def _hold(self, path):
        status = path.stat()
        if status.st_ino not in self._held:
            self._held[status.st_ino] = os.open(path, os.O_RDONLY)
        return status.st_ino, stat.S_ISDIR(status.st_mode)

    def _durable_entries(self, folder, prefix):
        for name, (inode, is_folder) in self._synced.get(folder, {}).items():
            yield prefix / name, None if is_folder else self._synced.get(inode, b"")
            if is_folder:
                yield from self._durable_entries(inode, prefix / name)


def lay_out(image, root):
    root.mkdir()
    for path, content in sorted(image.items()):
        if content is None:
            (root / path).mkdir()
        else:
            (root / path).write_bytes(content)
