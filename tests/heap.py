"""Make large allocations take new pages, whatever earlier tests have left in the heap."""

import contextlib
import ctypes
import gc

from timepatch._capture.memory.gauges import free_in_heap

_PLUG = 1 << 20  # bytes; smaller holes stay open


@contextlib.contextmanager
def holes_plugged():
    """glibc serves a request of any size from freed memory first, so resident memory stays flat."""
    if free_in_heap() is None:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    gc.collect()  # or else a collection could open a hole later
    plugs, came_from_hole = [], True
    while came_from_hole:
        free = free_in_heap()
        plugs.append(libc.malloc(_PLUG))
        came_from_hole = free_in_heap() < free - _PLUG // 2
    try:
        yield
    finally:
        for plug in plugs:
            libc.free(plug)
