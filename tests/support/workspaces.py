"""A call's workspaces share one allocation, which hides an overrun of one into the next. Here each has its own."""

import contextlib

from flash_ck import _C


@contextlib.contextmanager
def separate_workspaces():
    earlier = _C.separate_workspaces(True)
    try:
        yield
    finally:
        _C.separate_workspaces(earlier)
