"""One instantiation of a kernel template, and the layout of its argument."""

import functools
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from flash_ck import _C
from flash_ck.rtc.toolchain.binary import Binary
from flash_ck.rtc.toolchain.build import compile_kernel
from flash_ck.rtc.toolchain.targets import find_target

_CPP_TYPES: dict[object, str] = {
    None: "None",
    "float64": "double",
    "float32": "float",
    "tf32": "tf32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e4m3fnuz": "e4m3fnuz",
    "bool": "u8",
    "int8": "u8",
    "uint8": "u8",
    "int32": "int",
    "int64": "i64",
}


def dtype_name(dtype: object) -> str:
    """The name of a torch or NumPy dtype, or that name itself."""
    return str(dtype).removeprefix("torch.")


class Parameter(NamedTuple):
    offset: int
    format: str  # as the `struct` module writes it
    default: int  # what makes a plain call: no window, no splits, every sequence


@functools.cache
def _layout(struct_name: str) -> tuple[dict[str, Parameter], bytes]:
    """Its fields, and the bytes of its defaults, of which only ints have any but 0."""
    defaults, leaves = _C.layout(struct_name)
    found = {
        name.removeprefix("attention."): Parameter(offset, form, struct.unpack_from("i", defaults, offset)[0])
        for name, offset, form in leaves
    }
    return found, defaults


@dataclass(frozen=True)
class Kernel:
    """It is launched on a flat grid, with one struct as its argument."""

    name: str  # of its entry point
    source: str = field(repr=False)
    threads: int
    _struct: str

    @property
    def parameter_bytes(self) -> int:
        return len(_layout(self._struct)[1])

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """The struct's fields, by their dotted names in params.h. Offsets may change between releases."""
        return _layout(self._struct)[0]

    def pack(self, values: Mapping[str, float | bytes]) -> bytes:
        """The struct, with these fields and the defaults of the others. A pointer is an int."""
        parameters, defaults = _layout(self._struct)
        packed = bytearray(defaults)
        for name, value in values.items():
            if name not in parameters:
                raise ValueError(f"{self.name} has no parameter {name!r}")
            struct.pack_into(parameters[name].format, packed, parameters[name].offset, value)
        return bytes(packed)

    def compile(self, target: str) -> Binary:
        """Compiles the source, or reads it from the cache."""
        return compile_kernel(self.source, find_target(target).arch)


def instantiate(
    template: str,
    header: str,
    *,
    threads: int,
    params: str = "AttentionParams",
    types: Mapping[str, object],
    values: Mapping[str, int | bool],
    mods: str | None = None,
) -> Kernel:
    """`template<Config>`, where Config has these types and values, and `Mods` is the struct that `mods` defines."""
    name = "flash_ck" + "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in template)
    members = [f"using {member} = {_CPP_TYPES[dtype]};" for member, dtype in types.items()]
    if mods is not None:
        members.append(mods or "using Mods = NoMods;")
    members += [
        f"static constexpr {type(value).__name__} {key} = {str(value).lower()};" for key, value in values.items()
    ]
    body = "".join(f"  {line}\n" for member in members for line in member.splitlines())
    source = (
        f'#include "{header}"\n\n'
        f"namespace flash_ck {{\nstruct Config {{\n{body}}};\n}}  // namespace flash_ck\n\n"
        f"FLASH_CK_KERNEL({name}, flash_ck::{template}<flash_ck::Config>)\n"
    )
    return Kernel(name, source, threads, params)
