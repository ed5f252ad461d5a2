"""The type, help and unit of metrics."""

from promlake.query.guard.read import Attempt, Kind, Read

from .envelope import Envelope


class MetadataLookup(Read):
    """As in Prometheus, here it is a negative limit that means none."""

    def __init__(self, metric: str = "", limit: int = -1) -> None:
        super().__init__(Kind.METADATA, metric, key=limit)
        self._limit = limit

    def answer(self, attempt: Attempt) -> Envelope:
        known = attempt.reader.metadata()
        names = ([self.text] if self.text in known else []) if self.text else sorted(known)
        kept = names[: self._limit] if self._limit >= 0 else names
        return Envelope.around({name: [known[name]._asdict()] for name in kept}, attempt.reader.warnings)
