"""A record as a line of JSON with a checksum, and the fields that every kind of record starts with."""

import json
import zlib
from typing import Any

import msgspec


class Head(msgspec.Struct, frozen=True):
    """A record of format 1 has none of the last three."""

    idx: int
    label: int
    seconds: float  # the input's share of its process's time
    specification: str | None = None  # the digest of the one that it was made under
    input: str | None = None  # a hash of the input, as the models got it
    forms: tuple[str, ...] | None = None  # in which each member ran


read_head = msgspec.json.Decoder(Head).decode


def sealed(record: dict[str, Any]) -> bytes:
    """The record's line, ending in the CRC-32 of all that stands before the checksum's key."""
    body = json.dumps(record, separators=(",", ":"), allow_nan=False).encode().removesuffix(b"}")
    return body + _checksum(body) + b"\n"


def is_intact(line: bytes) -> bool:
    """False for a line that was torn by a crash, or changed since."""
    body, _, _ = line.rpartition(b',"crc":')
    return bool(body) and line.rstrip() == body + _checksum(body)


def _checksum(body: bytes) -> bytes:
    return b',"crc":%d}' % zlib.crc32(body)
