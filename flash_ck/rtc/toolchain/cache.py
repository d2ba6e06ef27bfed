"""The disk cache of compiled kernels.

An entry is the file <root>/<version>/<kind>/<key>/<builder>-<checksum>. Its name holds its checksum, so one atomic
rename publishes both, and a damaged entry is rebuilt. Readers take no lock and write nothing, so a cache may be
read-only. Where an entry cannot be stored, the caller still gets what was built.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from flash_ck.rtc.toolchain import folders
from flash_ck.rtc.toolchain.log import logger

_VERSION = "v1"
_PID_BYTES = 10  # a lock file names its last holder

Key = Sequence[str | bytes]


class _Entry(NamedTuple):
    content: bytes
    path: Path | None  # None where it could not be stored


def root() -> Path:
    return folders.chosen("FLASH_CK_CACHE_DIR") or folders.ours("XDG_CACHE_HOME", "~/.cache")


def data(kind: str, key_parts: Key, build: Callable[[], bytes], builder: str = "") -> bytes:
    """What `build` returns, built once for each key and `builder` among all threads and processes."""
    return _obtain(kind, key_parts, build, builder).content


def has(kind: str, key_parts: Key, builder: str) -> bool:
    return _read(_folder(kind, key_parts), _digest(builder)) is not None


def from_any_builder(kind: str, key_parts: Key) -> bytes | None:
    """What `data` stored under this key, whoever built it."""
    entry = _read(_folder(kind, key_parts), "")
    return entry.content if entry else None


_unstored: list[IO[bytes]] = []  # temporary files, which last as long as the process


def file(kind: str, key_parts: Key, build: Callable[[Path], None]) -> Path:
    """A verified copy of the file that `build` writes at the path that it is given."""

    def build_content() -> bytes:
        with tempfile.TemporaryDirectory(prefix="flash_ck-") as scratch:
            build(output := Path(scratch, "output"))
            return output.read_bytes()

    entry = _obtain(kind, key_parts, build_content, "")
    if entry.path:
        return entry.path
    _unstored.append(copy := tempfile.NamedTemporaryFile(prefix="flash_ck-"))  # noqa: SIM115
    copy.write(entry.content)
    copy.flush()
    return Path(copy.name)


def contents() -> dict[str, list[Path]]:
    """The entries of each kind, of any version of the cache."""
    found: dict[str, list[Path]] = {}
    for path in sorted(root().glob("v[0-9]*/*/*/*-*")):
        if _is_key(path.parent):
            found.setdefault(path.parents[1].name, []).append(path)
    return found


def clear() -> None:
    """Leaves the locks, which a builder may hold, and whatever else is in the folder."""
    for folder in filter(_is_key, root().glob("v[0-9]*/*/*")):
        for path in (*folder.glob("*-*"), *folder.glob("partial.*")):
            path.unlink(missing_ok=True)


_unwritable: set[Path] = set()


def failed_to_store() -> bool:
    return root() in _unwritable


def is_writable() -> bool:
    return os.access(next(folder for folder in (root(), *root().parents) if folder.exists()), os.W_OK)


def _is_key(folder: Path) -> bool:
    return re.fullmatch("[0-9a-f]{32}", folder.name) is not None


def _digest(*parts: str | bytes) -> str:
    state = hashlib.sha256()
    for part in parts:
        encoded = part.encode() if isinstance(part, str) else part
        state.update(len(encoded).to_bytes(8, "little"))
        state.update(encoded)
    return state.hexdigest()[:32]


def _folder(kind: str, key_parts: Key) -> Path:
    return root() / _VERSION / kind / _digest(*key_parts)


def _obtain(kind: str, key_parts: Key, build: Callable[[], bytes], builder: str) -> _Entry:
    folder, prefix = _folder(kind, key_parts), _digest(builder)
    if entry := _read(folder, prefix):
        return entry
    with _lock(folder):
        if entry := _read(folder, prefix):
            return entry
        content = build()
        return _Entry(content, _publish(folder / f"{prefix}-{_checksum(folder, content)}", content))


def _checksum(folder: Path, content: bytes) -> str:
    return _digest(folder.name, content)  # with the key, so that an entry is void in another's place


def _read(folder: Path, prefix: str) -> _Entry | None:
    try:
        paths = sorted(folder.glob(f"{prefix}*-*"))
    except OSError:
        return None
    for path in paths:
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            if path.name.endswith(_checksum(folder, content)):
                return _Entry(content, path)
            logger.info("ignoring the damaged cache entry %s", path)
    return None


def _make_private(folder: Path) -> None:
    if not folder.is_dir():
        _make_private(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


awaited: dict[int, str] = {}  # by the threads that wait for a lock: the process that holds it


def _acquire(lock: int) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        awaited[threading.get_ident()] = os.pread(lock, _PID_BYTES, 0).decode().strip() or "?"
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        finally:
            del awaited[threading.get_ident()]
    with contextlib.suppress(OSError):  # the disk may be full
        os.pwrite(lock, str(os.getpid()).ljust(_PID_BYTES).encode(), 0)


@contextlib.contextmanager
def _lock(folder: Path) -> Iterator[None]:
    """Spares others a build that is under way. The OS releases it when its holder dies, and its file is never deleted.

    Correctness does not rest on it, so where the file system refuses, we go on without.
    """
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            _make_private(folder)
            descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            held.callback(os.close, descriptor)
            _acquire(descriptor)
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # closing is not enough after a fork
        yield


def _publish(path: Path, content: bytes) -> Path | None:
    partial = None
    try:
        _make_private(path.parent)
        descriptor, partial = tempfile.mkstemp(prefix="partial.", dir=path.parent)
        with open(descriptor, "wb") as output:
            output.write(content)
        os.replace(partial, path)
    except OSError as error:
        if partial:
            with contextlib.suppress(OSError):
                os.unlink(partial)
        _unwritable.add(root())
        _warn_once(root(), error.strerror)
        return None
    return path


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    logger.warning(
        "flash_ck cannot write its kernel cache in %s (%s), so every process will compile anew. "
        "Set FLASH_CK_CACHE_DIR to a writable folder.",
        folder,
        reason,
    )
