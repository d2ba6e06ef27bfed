"""Fills the cache with kernels that may be wanted soon, on spare cores.

The compilers run in a process of their own, which ends when ours does. In a thread they would crash at exit, and
hipRTC would make a call wait for them, since it builds one kernel at a time.
"""

import contextlib
import ctypes
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from flash_ck.rtc.toolchain import build, cache, compilers
from flash_ck.rtc.toolchain.kernel import Kernel
from flash_ck.rtc.toolchain.log import logger

_BUSY_CORES = 2  # the program's own thread, and the compiler that it waits for
_MAX_THREADS = 14  # a compiler takes about 300 MB
_NICENESS = 10  # not the most, since a call may come to wait for one of these builds
_WORKER = "import sys; sys.modules['torch'] = None; from flash_ck.rtc.toolchain.background import work; work()"

_Wish = tuple[str, Callable[[], Iterable[Kernel]]]  # a target, and what lists kernels for it
_Job = tuple[str, str, tuple[Path, ...]]  # a source, its target, and the compiler's libraries

_wishes: queue.SimpleQueue[_Wish]
_served: threading.Lock  # held by the thread that serves the wishes, once there is one


def _reset() -> None:
    global _wishes, _served
    _wishes, _served = queue.SimpleQueue(), threading.Lock()


_reset()
os.register_at_fork(after_in_child=_reset)


def wish_for(arch: str, kernels: Callable[[], Iterable[Kernel]]) -> None:
    """Returns at once: even the list is made in another thread."""
    if os.environ.get("FLASH_CK_BACKGROUND_BUILDS") == "0":
        return
    _wishes.put((arch, kernels))
    if _served.acquire(blocking=False):
        with contextlib.suppress(RuntimeError):  # the program is ending
            threading.Thread(target=_serve, name="flash_ck builds", daemon=True).start()


def _serve() -> None:
    while True:
        try:
            _grant(_jobs_of(*_wishes.get()))
        except (OSError, RuntimeError, ValueError) as error:  # a call that needs the kernel will meet it again
            logger.info("the builds in the background have stopped: %s", error)


def _jobs_of(arch: str, kernels: Callable[[], Iterable[Kernel]]) -> list[_Job]:
    sources = dict.fromkeys(kernel.source for kernel in kernels())
    libraries = compilers.compiler_for(arch).libraries
    return [(source, arch, libraries) for source in sources if not build.is_cached(source, arch)]


def _grant(jobs: list[_Job]) -> None:
    """A later wish goes first: a list begins with its likeliest kernels, so what is left of an earlier one can wait."""
    if not jobs or not cache.is_writable() or getattr(sys, "frozen", False):
        return
    logger.info("building %d kernels in the background", len(jobs))
    threads, running = min(max(len(os.sched_getaffinity(0)) - _BUSY_CORES, 1), _MAX_THREADS), 0
    with subprocess.Popen(
        [sys.executable, "-c", _WORKER],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "FLASH_CK_LOG": "0"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as worker:
        assert worker.stdin is not None and worker.stdout is not None
        try:
            while jobs or running:
                if jobs and running < threads:
                    pickle.dump(jobs.pop(0), worker.stdin)
                    worker.stdin.flush()
                    running += 1
                elif os.read(worker.stdout.fileno(), 1):
                    running -= 1
                else:
                    raise RuntimeError("the compiler's process has ended")
                while not _wishes.empty():
                    jobs = list(dict.fromkeys(_jobs_of(*_wishes.get()) + jobs))
        finally:
            worker.kill()  # a fork of ours may be holding its input open


def work() -> None:
    """The worker's program. It writes a byte for each job that ends, and ends with its input."""
    os.nice(_NICENESS)
    pool = ThreadPoolExecutor(_MAX_THREADS)
    try:
        while True:
            source, arch, libraries = pickle.load(sys.stdin.buffer)
            for library in libraries:
                ctypes.CDLL(library)  # so that it finds the same compiler
            pool.submit(build.compile_kernel, source, arch).add_done_callback(lambda _: os.write(1, b"."))
    finally:
        os._exit(0)
