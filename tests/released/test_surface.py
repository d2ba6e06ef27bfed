"""A program that was written against a release still finds all that it used. Additions pass, and nothing else."""

import json
import re

import pytest

from flash_ck.rtc.toolchain import sources
from tests.clients.conftest import flash_attn  # noqa: F401 (a fixture)
from tests.released import surface


@pytest.fixture
def released(release):
    return json.loads((release / "surface.json").read_text())


def accepts(now, then):
    """Whether each call that suited the parameters `then` means the same to those of `now`."""
    positional = [parameter for parameter in then if not parameter.startswith("*")]
    added = set(now) - set(then)
    optional = all("=" in parameter or parameter.startswith(("**", "...")) for parameter in added)
    return now[: len(positional)] == positional and set(then) <= set(now) and optional


@pytest.mark.parametrize(
    ("now", "passes"),
    [
        ("q k=1 *bias=None", True),
        ("q k=1 v=2 *new=0 *bias=None", True),
        ("q v=2 k=1 *bias=None", False),
        ("q k=2 *bias=None", False),
        ("q k=1", False),
        ("q k=1 *bias=None *new", False),
    ],
)
def test_only_additions_are_accepted(now, passes):
    assert accepts(now.split(), ["q", "k=1", "*bias=None"]) == passes


def test_names_and_signatures(released, flash_attn):  # noqa: F811
    now = surface.names()
    assert not released["names"].keys() - now.keys()
    assert not {name: now[name] for name, then in released["names"].items() if then and not accepts(now[name], then)}


def test_commands_and_flags(released):
    now = surface.flags()
    assert not [flag for flag, found in now.items() if found["required"] and flag not in released["flags"]]
    for flag, then in released["flags"].items():
        assert now[flag] | {"choices": None} == then | {"choices": None}, flag
        assert not now[flag]["choices"] or set(then["choices"]) <= set(now[flag]["choices"]), flag


def test_variables_are_documented_and_read(released):
    files = [*sources.ROOT.parent.glob("flash_ck/**/*.py"), *sources.ROOT.glob("*/*.cpp")]
    read = set(re.findall(r'"(FLASH_CK_[A-Z_]+)"', "".join(file.read_text() for file in files)))
    assert set(released["variables"]) <= read & set(surface.variables())


def test_solutions_and_kernel_parameters_keep_their_names(released):
    now = surface.solutions()
    assert not {name for problem, then in released["solutions"].items() for name in then if name not in now[problem]}
    assert released["kernel_parameters"].items() <= surface.kernel_parameters().items()


def test_arguments_of_ops_are_only_appended_with_defaults(released):
    """A new field of `Attention`, or a new argument of an op, goes in `APPENDED`, in ops/library.py."""
    now = surface.schemas()
    for name, then in released["schemas"].items():
        count = len(then["arguments"])
        assert now[name]["arguments"][:count] == then["arguments"] and now[name]["returns"] == then["returns"], name
        assert all("=" in argument for argument in now[name]["arguments"][count:]), name
