"""Where files are kept: where the user says, or else by the XDG convention."""

import os
from pathlib import Path


def chosen(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(os.path.expanduser(value)).absolute() if value else None


def ours(xdg_variable: str, default: str) -> Path:
    """The convention ignores a path that is not absolute."""
    base = Path(os.environ.get(xdg_variable, ""))
    return (base if base.is_absolute() else Path(os.path.expanduser(default)).absolute()) / "flash_ck"
