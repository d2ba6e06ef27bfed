import errno
import os
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from flash_ck.rtc.toolchain import cache

pytestmark = pytest.mark.usefixtures("cache_folder")

CONTENT = bytes(range(256)) * 64

# Eight imports of torch would take longer than the rest of this file.
CHILD = """
import sys, time
sys.modules["torch"] = None
from flash_ck.rtc.toolchain import cache

def build(path):
    path.write_bytes(b"half")
    print("building", flush=True)
    time.sleep(float(sys.argv[1]))
    path.write_bytes(b"whole")

print("asking", flush=True)
print(cache.file("test", ["key"], build).read_text())
"""


class Builder:
    def __init__(self, seconds=0.0):
        self.seconds, self.calls = seconds, 0

    def __call__(self, path):
        self.calls += 1
        time.sleep(self.seconds)
        path.write_bytes(CONTENT)


def test_each_key_is_built_once():
    build = Builder()
    keys = [("a", ["x", "y"]), ("a", ["xy"]), ("a", [b"y", "x"]), ("b", ["x", "y"])]
    paths = [cache.file(kind, parts, build) for kind, parts in keys * 2]
    assert build.calls == len(set(paths)) == 4
    assert all(path.read_bytes() == CONTENT for path in paths)


@pytest.mark.parametrize("damaged", [b"", CONTENT[:-1], b"\1" + CONTENT[1:]], ids=["empty", "truncated", "one byte"])
def test_a_damaged_entry_is_rebuilt(damaged):
    build = Builder()
    cache.file("test", ["key"], build).write_bytes(damaged)
    assert cache.from_any_builder("test", ["key"]) is None
    assert [cache.file("test", ["key"], build).read_bytes() for _ in range(2)] == [CONTENT] * 2
    assert build.calls == 2


def test_an_entry_in_another_s_place_is_void():
    one, other = (cache.file("test", [key], Builder()) for key in "ab")
    other.unlink()
    one.rename(other.with_name(one.name))
    assert cache.from_any_builder("test", ["b"]) is None


def test_a_failed_build_leaves_nothing():
    def fail(path):
        path.write_bytes(b"half")
        raise FileNotFoundError("no compiler")

    with pytest.raises(FileNotFoundError, match="no compiler"):
        cache.file("test", ["key"], fail)
    assert cache.file("test", ["key"], Builder()).read_bytes() == CONTENT


def test_threads_wait_for_one_build():
    build = Builder(seconds=0.2)
    with ThreadPoolExecutor(8) as pool:
        contents = list(pool.map(lambda _: cache.file("test", ["key"], build).read_bytes(), range(8)))
    assert contents == [CONTENT] * 8 and build.calls == 1


def test_seven_processes_outlive_a_killed_builder(tmp_path, request):
    def start(seconds):
        child = subprocess.Popen(
            [sys.executable, "-c", CHILD, str(seconds)],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"TMPDIR": str(tmp_path)},
        )
        request.addfinalizer(child.kill)
        assert child.stdout.readline() == "asking\n"
        return child

    builder = start(600)
    assert builder.stdout.readline() == "building\n"
    waiting = [start(0.2) for _ in range(7)]
    builder.kill()
    builder.communicate()
    outputs = sorted(child.communicate(timeout=60)[0] for child in waiting)
    assert outputs == ["building\nwhole\n"] + ["whole\n"] * 6


def test_the_cache_is_private(cache_folder):
    cache.file("test", ["key"], Builder())
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [cache_folder, *cache_folder.rglob("*")])


def refuse(code):
    def call(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return call


def test_a_read_only_cache_serves_what_it_has_and_builds_the_rest(monkeypatch, caplog):
    cache.data("test", ["old"], lambda: b"old")
    for writer in ("open", "mkdir"):  # file modes would not stop root
        monkeypatch.setattr(os, writer, refuse(errno.EROFS))
    monkeypatch.setattr(cache.logger, "propagate", True)
    assert cache.data("test", ["old"], lambda: b"rebuilt") == b"old"
    assert [cache.data("test", [key], lambda: b"new") for key in "ab"] == [b"new"] * 2
    assert caplog.text.count("FLASH_CK_CACHE_DIR") == 1


def test_a_home_that_cannot_hold_a_cache_is_survived(monkeypatch):
    monkeypatch.delenv("FLASH_CK_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", os.devnull)
    assert cache.file("test", ["key"], Builder()).read_bytes() == CONTENT


def test_a_full_disk_leaves_no_partial_entry(cache_folder, monkeypatch):
    def open_on_a_full_disk(descriptor, mode):
        os.close(descriptor)
        return open("/dev/full", mode)

    monkeypatch.setattr(cache, "open", open_on_a_full_disk, raising=False)
    assert cache.file("test", ["key"], Builder()).read_bytes() == CONTENT
    assert [path.name for path in cache_folder.rglob("*") if path.is_file()] == ["lock"]


def test_a_file_system_without_locks_still_caches(monkeypatch):
    monkeypatch.setattr(cache.fcntl, "flock", refuse(errno.ENOLCK))
    build = Builder()
    assert cache.file("test", ["key"], build) == cache.file("test", ["key"], build)
    assert build.calls == 1


def test_the_default_place_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("FLASH_CK_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.root() == tmp_path / "xdg/flash_ck"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache.root() == tmp_path / ".cache/flash_ck"
