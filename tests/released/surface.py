"""The public surface as plain data: names, signatures, commands and the schemas of the ops."""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path
from unittest import mock

import torch

from flash_ck import cli, rtc

MODULES = (
    "flash_ck",
    "flash_ck.bert_padding",
    "flash_ck.integrations",
    "flash_ck.integrations.dtensor",
    "flash_ck.integrations.sdpa",
    "flash_ck.integrations.transformers",
    "flash_ck.layers",
    "flash_ck.layers.rotary",
    "flash_ck.rtc",
    "flash_attn",
    "flash_attn.bert_padding",
    "flash_attn.flash_attn_interface",
    "flash_attn.layers.rotary",
    "flash_attn.ops.triton.rotary",
    "flash_attn_2_cuda",
)
OPS = ("forward", "forward_into", "append_forward", "backward", "combine", "draw_rng_state")
MADE_BY_US = ("Binary", "Kernel", "Solution")  # so their constructors are not public


def parameters(function):
    """Such as "q", "causal=False" or "*bias=None", the last of which is keyword-only."""

    def text(parameter):
        stars = {parameter.KEYWORD_ONLY: "*", parameter.VAR_POSITIONAL: "...", parameter.VAR_KEYWORD: "**"}
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        return stars.get(parameter.kind, "") + parameter.name + default

    return [text(parameter) for parameter in inspect.signature(function).parameters.values()]


def _class(name, cls):
    if issubclass(cls, Exception):
        return {name: None, **{f"{name} is a {base.__name__}": None for base in cls.__mro__[1:-2]}}
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    members = {member: getattr(cls, member, None) for member in (*fields, *vars(cls)) if not member.startswith("_")}
    return {
        name: None if cls.__name__ in MADE_BY_US else parameters(cls),
        **{f"{name}.{member}": parameters(x) if inspect.isfunction(x) else None for member, x in members.items()},
    }


def names():
    """Each public name, with its parameters if it has any. compat must be importable."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        ours = [name for name, x in vars(module).items() if getattr(x, "__module__", "").startswith("flash_")]
        private_passes = [name for name in ours if re.match(r"_(wrapped_)?flash_attn|_get_block", name)]
        for name in (*getattr(module, "__all__", ours), *private_passes, *vars(module).keys() & {"__version__"}):
            value, qualified = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                found |= _class(qualified, value)
            else:
                found[qualified] = parameters(value) if callable(value) else None
    return found


def flags():
    """Each flag of each command."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=EOFError) as parse:
        try:
            cli.main([])
        except EOFError:
            (commands,) = parse.call_args.args[0]._subparsers._group_actions
    return {
        f"{command} {flag}": {
            "nargs": action.nargs,
            "choices": action.choices and list(action.choices),
            "default": None if action.dest == "jobs" else repr(action.default),  # that one is the machine's
            "required": action.required,
        }
        for command, parser in commands.choices.items()
        for action in parser._actions
        for flag in action.option_strings
    }


def variables():
    """Those that the manual names."""
    manual = "".join(page.read_text() for page in Path(cli.__file__).parents[2].glob("docs/*.md"))
    return sorted(set(re.findall(r"FLASH_CK_[A-Z_]+", manual)))


def solutions():
    """Their names, which tuning files hold."""
    problems = [
        rtc.Problem(op=op, dtype="bfloat16", head_dim=head_dim, value_dim=value_dim)
        for op in ("fwd", "bwd")
        for head_dim, value_dim in ((64, 64), (128, 128), (192, 128), (192, 192), (256, 256))
    ]
    return {
        f"{target} {each.op} {each.head_dim}/{each.value_dim}": sorted(
            {*(solution.name for solution in each.solutions(target)), *each.refusals(target)}
        )
        for target in ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "sm_90a")
        for each in problems
    }


def kernel_parameters():
    """The format and the default of each. Hopper's main kernels have all that the others have."""
    (kernel,) = rtc.Problem(op="fwd", dtype="bfloat16", head_dim=64).solutions("sm_90a")[0].kernels
    return {name: [parameter.format, parameter.default] for name, parameter in kernel.parameters.items()}


def schemas():
    def parts(schema):
        arguments, returns = re.fullmatch(r".*?\((.*)\) -> (.*)", str(schema)).groups()
        return {"arguments": arguments.split(", "), "returns": returns}

    return {name: parts(getattr(torch.ops.flash_ck, name).default._schema) for name in OPS}
