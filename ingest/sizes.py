"""The refusal of a body that decompresses too far. It imports little, for the OTLP translator."""

from promlake.common.errors import TooLargeError
from promlake.common.units import format_bytes


def too_large(max_bytes: int) -> TooLargeError:
    return TooLargeError(
        f"the body decompresses to more than max_write_decompressed_size ({format_bytes(max_bytes)}). "
        "Send smaller batches or raise the setting"
    )
