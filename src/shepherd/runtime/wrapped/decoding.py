"""Request bodies that were sent compressed. aiohttp could read only some of them before Python 3.14."""

from __future__ import annotations

import gzip
import io
import zlib

import zstandard


def decompressed(data: bytes, encoding: str, limit: int) -> bytes:
    """The body that has this Content-Encoding. Raises ValueError, also if it has more than `limit` bytes."""
    try:
        match encoding.strip().lower():
            case "" | "identity":
                return data
            case "zstd":
                data = (
                    zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read(limit + 1)
                )
            case "gzip":
                data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1)
            case "deflate":
                data = zlib.decompressobj().decompress(data, limit + 1)
            case _:
                raise ValueError(f"its encoding is {encoding}, and not zstd, gzip or deflate")
    except (zstandard.ZstdError, zlib.error, gzip.BadGzipFile, EOFError) as error:
        raise ValueError(f"it is not valid {encoding}: {error}") from None
    if len(data) > limit:
        raise ValueError(f"it holds more than {limit >> 20} MiB")
    return data
