"""Builds the kernels that a call is waiting for, and says so if that takes long."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from flash_ck.rtc.toolchain import cache
from flash_ck.rtc.toolchain.kernel import Kernel

Built = TypeVar("Built")

_PATIENCE = 1.0  # seconds


def build_all(kernels: Sequence[Kernel], build: Callable[[Kernel], Built], arch: str, purpose: str) -> list[Built]:
    """Side by side. Not in a pool, which refuses work once the main thread has returned."""
    futures: list[Future[Built]] = [Future() for _ in kernels]

    def settle(kernel: Kernel, future: Future[Built]) -> None:
        try:
            future.set_result(build(kernel))
        except Exception as error:
            future.set_exception(error)

    notice = threading.Timer(_PATIENCE, _announce, [f"a kernel for {arch} ({purpose})"])
    if os.environ.get("FLASH_CK_QUIET", "0") in ("", "0"):
        _start(notice)
    try:
        jobs = list(zip(kernels, futures, strict=True))
        for job in jobs[:1] + [job for job in jobs[1:] if not _start(threading.Thread(target=settle, args=job))]:
            settle(*job)
        return [future.result() for future in futures]
    finally:
        notice.cancel()


def _start(thread: threading.Thread) -> bool:
    """Python starts no thread at the very end of a program."""
    with contextlib.suppress(RuntimeError):
        thread.start()
    return thread.ident is not None


def _announce(purpose: str) -> None:
    holders = sorted(set(cache.awaited.copy().values()) - {str(os.getpid())})
    who = f"waiting for process {', '.join(holders)}, which is compiling" if holders else "compiling"
    print(f"flash_ck: {who} {purpose}. This is cached; FLASH_CK_QUIET=1 hides this line.", file=sys.stderr)
