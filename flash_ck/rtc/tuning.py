"""The winners that `python -m flash_ck tune` found, in a file that every later release can read.

    {"version": 1, "results": [{"device": ..., "problem": {...}, "solution": ..., "microseconds": {...}}]}

A problem lists only its fields that differ from their defaults, so that a release can add fields. A result that
cannot be used is kept, and draws a warning.
"""

import fcntl
import functools
import json
import shutil
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from flash_ck import _C
from flash_ck.rtc.problem import Problem
from flash_ck.rtc.toolchain import folders
from flash_ck.rtc.toolchain.log import logger
from flash_ck.rtc.toolchain.targets import find_target

VERSION = 1
_PRIVATE: dict[str, Any] = {each.name: each.default for each in fields(Problem) if not each.repr}

_Key = tuple[str, Problem]  # a device's name, and a class of calls


def path() -> Path:
    """Not in the cache, which is disposable."""
    return folders.chosen("FLASH_CK_TUNING_FILE") or folders.ours("XDG_DATA_HOME", "~/.local/share") / "tuning.json"


def results(file: Path) -> list[dict[str, Any]]:
    """Raises ValueError for a file that this release cannot read."""
    try:
        stored = json.loads(file.read_bytes())
        if (version := stored["version"]) == VERSION:
            return [each | {key: each[key] for key in ("device", "problem", "solution")} for each in stored["results"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, LookupError, TypeError) as error:
        reason = f"{type(error).__name__}: {error}"
        raise ValueError(f"{file} is not a readable tuning file ({reason}): mend it or remove it") from None
    raise ValueError(f"{file} is not a tuning file of version {VERSION} (it says {version!r}): upgrade flash_ck")


def _key(device: str, problem: Problem) -> _Key:
    """A split backward pass has the tiles of the unsplit one."""
    queries, keys = _C.query_class(problem.seqlen_q), _C.key_class(problem.seqlen_k)
    return device, replace(problem, seqlen_q=queries, seqlen_k=keys, split_heads=False, **_PRIVATE)


def _parse(result: Mapping[str, Any]) -> _Key:
    """Raises ValueError for a result that no call could use."""
    try:
        key = _key(result["device"], Problem(**result["problem"]))
        for field in fields(Problem):
            if isinstance(field.default, int) and not isinstance(value := getattr(key[1], field.name), int):
                raise ValueError(f"{field.name} must be like {json.dumps(field.default)}, got {json.dumps(value)}")
        target = find_target(result["device"].rpartition("(")[2].removesuffix(")"))
        names = [solution.name for solution in replace(key[1], _short=True)._ranked(target.arch)]
    except (TypeError, AttributeError) as error:
        raise ValueError(error) from None
    if result["solution"] not in names:
        raise ValueError(f"its solution must be one of {names}, got {result['solution']!r}")
    return key


@functools.cache
def _winners(file: Path) -> dict[_Key, str]:
    try:
        stored = results(file)
    except ValueError as error:
        logger.warning("flash_ck is ignoring its tuning results: %s", error)
        return {}
    winners = {}
    for number, result in enumerate(stored, 1):
        try:
            winners[_parse(result)] = result["solution"]
        except ValueError as error:
            entry = json.dumps({"device": result["device"], "problem": result["problem"]})
            logger.warning("flash_ck is ignoring result %d of %s, %s: %s", number, file, entry, error)
    return winners


def winner(device: str, problem: Problem) -> str | None:
    """The name of the best solution. A process reads the file once."""
    winners = _winners(path())
    return winners.get(_key(device, problem)) if winners else None


def tuned_lengths(device: str) -> set[tuple[int, int]]:
    """The queries and keys for which the device has some winner."""
    return {(problem.seqlen_q, problem.seqlen_k) for name, problem in _winners(path()) if name == device}


def store(device: str, problem: Problem, microseconds: Mapping[str, float]) -> None:
    """Records the fastest of these solutions, in place of any earlier result for the problem."""

    def is_replaced(other: Mapping[str, Any]) -> bool:
        try:
            return _key(other["device"], Problem(**other["problem"])) == _key(device, problem)
        except (ValueError, TypeError, AttributeError):
            return False

    given = {
        each.name: value
        for each in fields(problem)
        if each.repr and (value := getattr(problem, each.name)) != each.default
    }
    fastest = min(microseconds, key=microseconds.__getitem__)
    result = {"device": device, "problem": given, "solution": fastest, "microseconds": dict(microseconds)}
    file = path().resolve()  # so that a link is written through, and not replaced
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{file}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        others = [other for other in results(file) if not is_replaced(other)]
        partial = Path(f"{file}.partial")
        partial.write_text(json.dumps({"version": VERSION, "results": [*others, result]}, indent=1) + "\n", "utf-8")
        if file.exists():
            shutil.copymode(file, partial)
        partial.replace(file)
    _winners.cache_clear()
    _C.forget_choices()
