"""The arguments that flash_ck's kernels cannot serve."""

from typing import Any


def refuse(where: str = "", /, sm_margin: int = 0, **arguments: Any) -> None:
    """Raises unless the margin is 0 and the other arguments are None."""
    if sm_margin:
        raise ValueError(f"sm_margin must be 0, since flash_ck cannot leave multiprocessors idle, got {sm_margin}")
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} must be None{where}: flash_ck supports nothing else")
