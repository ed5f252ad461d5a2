"""A query read back, as formatted text or as a tree. No data is read, but parsing is work too."""

import json

from promlake.query.guard.read import Attempt, Kind, Read
from promlake.query.promql.json_tree import to_json_tree
from promlake.query.promql.printer import pretty

from .envelope import Envelope
from .expressions import parse_query


class FormatQuery(Read):
    def __init__(self, text: str) -> None:
        super().__init__(Kind.FORMAT_QUERY, text)

    def answer(self, attempt: Attempt) -> Envelope:
        return Envelope.around(pretty(parse_query(self.text)))


class SyntaxTree(FormatQuery):
    def answer(self, attempt: Attempt) -> Envelope:
        # orjson does not nest as deeply as a query may.
        encoded = json.dumps(to_json_tree(parse_query(self.text)), separators=(",", ":")).encode()
        return Envelope(lambda: [encoded])
