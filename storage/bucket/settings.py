"""What an operator can set about the bucket and the servers that share it."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from promlake.common.units import GIB, ByteSize

_SCHEMES = ("s3", "gs", "az", "abfs", "abfss", "file")
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


def _check_bucket_url(url: str) -> str:
    parts = urlsplit(url)
    is_whole = parts.path.strip("/") and not parts.netloc if parts.scheme == "file" else parts.netloc
    if parts.scheme not in _SCHEMES or not is_whole or parts.query or parts.fragment or ":" in parts.netloc:
        raise ValueError(
            "write it like s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or file:///folder; "
            "an endpoint goes in object_store_options, and credentials in the environment"
        )
    return url.rstrip("/")


def _check_server_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
        raise ValueError("write it like http://writer-0.example:9201, without credentials")
    return url.rstrip("/")


def _check_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError(f"{name[:100]!r} is not a name: use up to 63 letters, digits, '-', '_' and '.'")
    return name


_Name = Annotated[str, BeforeValidator(str), AfterValidator(_check_name)]
_ANY_CASE = BeforeValidator(lambda text: str(text).strip().lower())


class BucketSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    object_store: Annotated[str, AfterValidator(_check_bucket_url)] | None = Field(
        default=None,
        description="The bucket that keeps sealed data, such as `s3://bucket/prefix`; "
        "also `gs://`, `az://` and `file://`.",
    )
    object_store_options: dict[str, str] = Field(
        default={},
        description="The store's options, such as `endpoint` and `region`. Leave credentials to its usual"
        " variables.",
    )
    object_store_instance_credentials: bool = Field(
        default=False, description="Without other credentials, ask the cloud's metadata service for some."
    )
    object_cache_size: ByteSize = Field(
        default=10 * GIB, description="The disk that copies of the bucket's data may take."
    )
    role: Annotated[Literal["writer", "query"], _ANY_CASE] = Field(
        default="writer",
        description="A writer stores samples and answers from them. A query node answers from all of a "
        "bucket's writers.",
    )
    writer_id: _Name = Field(default="main", description="This writer's name in the bucket.")
    writer_group: _Name | None = Field(
        default=None, description="Writers with the same group are an HA pair: queries follow one at a time."
    )
    advertise_url: Annotated[str, AfterValidator(_check_server_url)] | None = Field(
        default=None,
        description="Where query nodes reach this writer. By default the listening address, "
        "or the host's name if that is every interface.",
    )
    unreachable_writers: Annotated[Literal["warn", "error"], _ANY_CASE] = Field(
        default="warn", description="What a query does when it needs a writer that is down."
    )
    retired_writers: tuple[_Name, ...] = Field(
        default=(), description="Writers that are gone for good. Their uploads are read, with no warning."
    )
    writer_token_file: Path | None = Field(
        default=None, description="A file with the token, of scope `cluster`, that is shown to writers."
    )
    writer_ca_file: Path | None = Field(
        default=None, description="PEM certificates that vouch for the writers, instead of the usual ones."
    )

    @model_validator(mode="after")
    def _check_bucket_is_given(self) -> Self:
        if self.object_store is None:
            if self.role == "query":
                raise ValueError("role query needs object_store, the bucket that its writers share")
            if self.writer_id != "main" or self.writer_group:
                raise ValueError("writer_id and writer_group name a writer in a bucket: set object_store too")
        return self
