"""The winners that `python -m flash_ck tune` found, in a file that every later release can read.

    {"version": 1, "results": [{"device": ..., "problem": {...}, "solution": ..., "microseconds": {...}}]}

A problem lists only its fields that differ from their defaults, so that a release can add fields. A result whose
solution no longer exists is kept, and has no effect.
"""

import fcntl
import functools
import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from flash_ck.rtc import folders
from flash_ck.rtc.log import logger
from flash_ck.rtc.problem import Problem

VERSION = 1


def path() -> Path:
    """Not in the cache, which is disposable."""
    return folders.chosen("FLASH_CK_TUNING_FILE") or folders.ours("XDG_DATA_HOME", "~/.local/share") / "tuning.json"


def results(file: Path) -> list[dict[str, Any]]:
    """Raises ValueError for a file that this release cannot read."""
    try:
        stored = json.loads(file.read_text(encoding="utf-8"))
        version, found = stored["version"], stored["results"]
        if version == VERSION and all(isinstance(each["solution"], str) and _key(each) for each in found):
            return list(found)
    except FileNotFoundError:
        return []
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{file} is not a readable tuning file ({error!r}): mend it or remove it") from None
    raise ValueError(f"{file} is not a tuning file of version {VERSION} (it says {version!r}): upgrade flash_ck")


def _describe(device: str, problem: Problem) -> dict[str, Any]:
    given = {each.name: value for each in fields(problem) if (value := getattr(problem, each.name)) != each.default}
    return {"device": device, "problem": given}


def _key(result: Mapping[str, Any]) -> str:
    return json.dumps([result["device"], result["problem"]], sort_keys=True)


@functools.cache
def _winners(file: Path) -> dict[str, str]:
    try:
        return {_key(result): result["solution"] for result in results(file)}
    except ValueError as error:
        logger.warning("flash_ck is ignoring its tuning results: %s", error)
        return {}


def winner(device: str, problem: Problem) -> str | None:
    """The name of the best solution. A process reads the file once."""
    winners = _winners(path())
    return winners.get(_key(_describe(device, problem))) if winners else None


def store(device: str, problem: Problem, microseconds: Mapping[str, float]) -> None:
    """Records the fastest of these solutions, in place of any earlier result for the problem."""
    file = path()
    result = _describe(device, problem)
    result |= {"solution": min(microseconds, key=microseconds.__getitem__), "microseconds": dict(microseconds)}
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{file}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        others = [other for other in results(file) if _key(other) != _key(result)]
        partial = Path(f"{file}.partial")
        partial.write_text(json.dumps({"version": VERSION, "results": [*others, result]}, indent=1) + "\n", "utf-8")
        partial.replace(file)
    _winners.cache_clear()
