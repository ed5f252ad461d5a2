"""A folder with what backups use of `Bucket`, so that they need no extra."""

import shutil
from collections.abc import Callable
from pathlib import Path

from promlake.common import durable
from promlake.common.errors import DamagedFileError
from promlake.storage.parquet.parts import read_range


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.url = str(self.root)

    def get(self, key: str) -> bytes:
        return (self.root / key).read_bytes()

    def get_range(self, key: str, start: int, end: int) -> bytes:
        return read_range(self.root / key, start, end)

    def put(self, key: str, content: bytes) -> None:
        durable.write_file(self.root / key, [content])

    def upload(self, key: str, path: Path, checksum: int, checkpoint: Callable[[], None]) -> None:
        """Returns once the copy has been read back whole, with this CRC-32."""
        checkpoint()
        target = self.root / key
        if target.exists() and durable.file_checksum(target) == checksum:
            return
        durable.make_folder(target.parent)
        shutil.copyfile(path, unfinished := target.with_name(target.name + ".tmp"))
        durable.sync(unfinished)
        if durable.file_checksum(unfinished) != checksum:
            raise DamagedFileError(f"{target} differs from what was copied. Check both disks.")
        durable.move(unfinished, target)

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)
        for parent in Path(key).parents[:-1]:
            durable.remove_if_empty(self.root / parent)

    def keys(self, folder: str) -> list[str]:
        return [
            str(path.relative_to(self.root)) for path in (self.root / folder).rglob("*") if path.is_file()
        ]
