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

from flash_ck.rtc.toolchain import build, cache, compilers
from flash_ck.rtc.toolchain.kernel import Kernel
from flash_ck.rtc.toolchain.log import logger

_BUSY_CORES = 2  # the program's own thread, and the compiler that it waits for
_MAX_THREADS = 14  # a compiler takes about 300 MB
_NICENESS = 10  # not the most, since a call may come to wait for one of these builds
_WORKER = "import sys; sys.modules['torch'] = None; from flash_ck.rtc.toolchain.background import work; work()"

_Wish = tuple[str, Callable[[], Iterable[Kernel]]]  # a target, and what lists kernels for it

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
        wishes = [_wishes.get()]
        while not _wishes.empty():
            wishes.append(_wishes.get())
        try:
            _grant(wishes)
        except (OSError, RuntimeError, ValueError) as error:  # a call that needs the kernel will meet it again
            logger.info("no kernels were built in the background: %s", error)


def _grant(wishes: list[_Wish]) -> None:
    wanted = {(kernel.source, arch): None for arch, kernels in wishes for kernel in kernels()}
    jobs = [job for job in wanted if not build.is_cached(*job)]
    if not jobs or not cache.is_writable() or getattr(sys, "frozen", False):
        return
    libraries = [library for arch, _ in wishes for library in compilers.compiler_for(arch).libraries]
    logger.info("building %d kernels in the background", len(jobs))
    with subprocess.Popen(
        [sys.executable, "-c", _WORKER],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "FLASH_CK_LOG": "0"},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as worker:
        assert worker.stdin is not None
        pickle.dump((libraries, jobs), worker.stdin)
        worker.stdin.flush()
        worker.wait()


def work() -> None:
    """The worker's program. Its input stays open for as long as the process that started it lives."""
    os.nice(_NICENESS)
    libraries, jobs = pickle.load(sys.stdin.buffer)
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    for library in libraries:
        ctypes.CDLL(library)  # so that it finds the same compiler
    with ThreadPoolExecutor(min(max(len(os.sched_getaffinity(0)) - _BUSY_CORES, 1), _MAX_THREADS)) as pool:
        for job in jobs:
            pool.submit(build.compile_kernel, *job)
    os._exit(0)
