"""Reads that the operator has blocked by pattern."""

from collections.abc import Sequence

import pyarrow as pa

from promlake.common import work
from promlake.common.regex import Regex
from promlake.query.promql.printer import selector_text

from .read import Scan
from .refusals import BlockedError
from .settings import BlockedRead


class Blocklist:
    def __init__(self, entries: Sequence[BlockedRead]) -> None:
        self._entries = [(Regex.anywhere(entry.pattern), entry) for entry in entries]

    def check(self, text: str, scans: Sequence[Scan]) -> None:
        if not self._entries:
            return
        # Printed afresh, so that other spacing, quotes or order do not evade a pattern.
        spellings = [text]
        for scan in scans:
            work.checkpoint()
            spellings.append(selector_text(scan.selector))
        encoded = pa.array([spelling.encode(errors="replace") for spelling in spellings], pa.string())
        for pattern, entry in self._entries:
            if pattern.matches(encoded).any():
                reason = f" The reason given: {entry.reason}" if entry.reason else ""
                raise BlockedError(
                    f"This read matches the pattern `{entry.pattern}` in blocked_reads. "
                    f"Change the read, or ask this server's operator.{reason}"
                )
