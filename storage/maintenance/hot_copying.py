"""Makes the hot copies that a restart has lost, for the parts of which reads want a few series."""

import functools
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from promlake.common.errors import DamagedFileError
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.parquet.parts import Footer, Part, read_keyed


def copy_a_part(catalog: Catalog, wanted: deque[Part], checkpoint: Callable[[], None]) -> bool:
    """Whether more may be wanted. A part gets one try, so a short disk does not keep this busy."""
    if not wanted:
        return False
    part = wanted.pop()
    with catalog.retirement.reading(), suppress(DamagedFileError):  # Repair takes that part out.
        if not catalog.lacks_hot_copy(part) or (copy := catalog.hot_copies.begin(part.location.hour)) is None:
            return True
        footer = catalog.read_local_part(part, functools.partial(Footer.read, part))
        for group in range(len(footer.row_counts)):
            checkpoint()
            if copy.file is None:
                break
            read = functools.partial(read_keyed, part, footer=footer, group=group)
            copy.add(*catalog.read_local_part(part, read))
        copy.finish()
        catalog.attach_hot_copy(part, copy)
    return True
