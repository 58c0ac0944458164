"""Compression by the system's libzstd. The standard library's zlib is ten times too slow for a process's memory."""

from __future__ import annotations

import ctypes

from shepherd.sandbox.checkpoint.refusal import Refusal

_LEVEL = 1
_BUFFERS = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t)


def _load() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libzstd.so.1")
    except OSError:
        return None
    library.ZSTD_compress.argtypes = (*_BUFFERS, ctypes.c_int)
    library.ZSTD_decompress.argtypes = _BUFFERS
    library.ZSTD_compress.restype = library.ZSTD_decompress.restype = ctypes.c_ssize_t
    return library


_library = _load()


def _address(data: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(data))


def compress(data: memoryview, space: memoryview) -> memoryview:
    """The compressed data, in `space`. If that would be no shorter, or there is no library, the data itself."""
    if _library is None:
        return data
    size = _library.ZSTD_compress(_address(space), len(data) - 1, _address(data), len(data), _LEVEL)
    return space[:size] if size > 0 else data


def decompress(data: memoryview, into: memoryview) -> bool:
    """Whether it filled `into` exactly."""
    if _library is None:
        raise Refusal("its image is compressed, and libzstd is not installed")
    return bool(_library.ZSTD_decompress(_address(into), len(into), _address(data), len(data)) == len(into))
