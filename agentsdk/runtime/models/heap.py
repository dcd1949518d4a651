"""Makes glibc's heap keep freed memory for reuse, as torch's allocators do on an accelerator.

By default it returns a pack's activations to the system, and the next pack has to page them in
again. Other C libraries are left as they are.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_SETTINGS = {
    _M_TRIM_THRESHOLD: 2**31 - 1,
    _M_TOP_PAD: 2**26,  # the size of one of a thread's heaps, so that an empty one stays
    _M_MMAP_THRESHOLD: 2**25,  # the highest that it reaches by itself
}
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    if _GLIBC:
        for parameter, value in _SETTINGS.items():
            _GLIBC.mallopt(parameter, value)


def return_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
