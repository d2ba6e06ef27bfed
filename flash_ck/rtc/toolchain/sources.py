"""Where the kernel sources are, and which of them an instantiation includes."""

import re
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[2]

# Holds kernels/ and simulator/: inside the package in a wheel, beside it in a checkout.
ROOT = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


def headers(source: str) -> dict[str, str]:
    """The text of each header under kernels/ that `source` reaches, under any condition, by the name that includes it.

    A compiler is given these texts and no folder to search, so it compiles exactly what the cache's key was made from.
    """
    found: dict[str, str] = {}
    pending = _INCLUDE.findall(source)
    while pending:
        name = pending.pop()
        path = ROOT / "kernels" / name
        if name not in found and not name.startswith((".", "/")) and path.is_file():
            found[name] = path.read_text(encoding="utf-8")
            pending += _INCLUDE.findall(found[name])
    return dict(sorted(found.items()))
