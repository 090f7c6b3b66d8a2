"""A request to a server's shard, or its reply, as bytes: plain fields and a chunk of arrays."""

from __future__ import annotations

import io
import json
from typing import Any, Mapping

import numpy as np

from mxrec.format.contents import Chunk


def encode(fields: Any, chunk: Mapping[str, np.ndarray] | None = None) -> bytes:
    file = io.BytesIO()
    arrays: Any = {**(chunk or {}), "fields": np.frombuffer(json.dumps(fields).encode(), np.uint8)}
    np.savez(file, **arrays)
    return file.getvalue()


def decode(data: bytes) -> tuple[Any, Chunk]:
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        chunk = dict(arrays)
    return json.loads(chunk.pop("fields").tobytes()), chunk


def request(
    client: int, command: str, chunk: Mapping[str, np.ndarray] | None = None, **arguments: Any
) -> np.ndarray:
    """The input of `MxrecCallShard`, for the method `command` of `service.ServedShard`."""
    fields = {"client": client, "command": command, "arguments": arguments}
    return np.frombuffer(encode(fields, chunk), np.uint8)
