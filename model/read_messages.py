"""The messages of Prometheus's remote read, with only the fields that promlake uses.

A nested message is declared as bytes, which is the same on the wire. So it can be counted before it is
parsed, and passed on without being parsed at all.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from .matchers import MatchOp

OPERATORS = {0: MatchOp.EQUAL, 1: MatchOp.NOT_EQUAL, 2: MatchOp.REGEX, 3: MatchOp.NOT_REGEX}
SAMPLES_REPLY, STREAMED_REPLY = 0, 1

_Field = descriptor_pb2.FieldDescriptorProto
_NUMBER = {"type": _Field.TYPE_INT64}
_NUMBERS = {"type": _Field.TYPE_INT32, "label": _Field.LABEL_REPEATED}
_TEXT = {"type": _Field.TYPE_STRING}
_BYTES = {"type": _Field.TYPE_BYTES}
_MESSAGES = {"type": _Field.TYPE_BYTES, "label": _Field.LABEL_REPEATED}


def _message_class(name: str, /, **fields: Any) -> Any:
    """The fields are numbered from 1."""
    file = descriptor_pb2.FileDescriptorProto(name=name, syntax="proto3")
    message = file.message_type.add(name=name)
    for number, (field_name, kind) in enumerate(fields.items(), 1):
        message.field.add(name=field_name, number=number, **kind)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


ReadRequest = _message_class("ReadRequest", queries=_MESSAGES, accepted_replies=_NUMBERS)
ReadQuery = _message_class("ReadQuery", start_ms=_NUMBER, end_ms=_NUMBER, matchers=_MESSAGES)
ReadMatcher = _message_class("ReadMatcher", operator=_NUMBER, name=_TEXT, value=_TEXT)
ReadReply = _message_class("ReadReply", results=_MESSAGES)
# One query's result. Byte for byte, it is also a remote-write 1.0 request.
SeriesList = _message_class("SeriesList", series=_MESSAGES)
# A remote-write 1.0 request with only metadata.
MetadataList = _message_class("MetadataList", series=_MESSAGES, reserved=_NUMBER, descriptions=_MESSAGES)
MetricDescription = _message_class(
    "MetricDescription", type=_NUMBER, family=_TEXT, reserved=_NUMBER, help=_BYTES, unit=_BYTES
)
