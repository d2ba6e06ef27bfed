"""A compiled kernel, and the resources that it uses."""

import re
import struct
from dataclasses import dataclass, field

_SYMBOL_TABLE = 2  # an ELF section's type


@dataclass(frozen=True)
class Binary:
    code: bytes = field(repr=False)  # a bare ELF: a cubin, or an AMD code object
    registers: int  # of a thread; on AMD the vector registers, accumulators included
    shared_bytes: int  # of a block: static on AMD; on NVIDIA dynamic, to be asked for at launch
    scratch_bytes: int  # of a thread: spills, and arrays that did not stay in registers
    log: str = field(repr=False)  # what the compiler said


def _variable(elf: bytes, name: bytes) -> int:
    """The initial value of a 32-bit variable in a cubin, or 0 if it has none of that name."""
    (table,), (entry_bytes, count) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<HH", elf, 0x3A)
    sections = [struct.unpack_from("<4xI16xQQI", elf, table + i * entry_bytes) for i in range(count)]
    _, start, size, names = next(section for section in sections if section[0] == _SYMBOL_TABLE)
    for name_at, section, offset in struct.iter_unpack("<I2xHQ8x", elf[start : start + size]):
        if elf.startswith(name + b"\0", sections[names][1] + name_at):
            return int(struct.unpack_from("<I", elf, sections[section][1] + offset)[0])
    return 0


def nvidia_binary(code: bytes, log: str) -> Binary:
    """Reads the report of `ptxas -v`."""

    def reported(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    return Binary(
        code,
        registers=reported(r"Used (\d+) registers"),
        shared_bytes=_variable(code, b"flash_ck_shared_bytes"),
        scratch_bytes=reported(r"(\d+) bytes (?:stack frame|cumulative stack size)"),
        log=log,
    )


def amd_binary(code: bytes, log: str) -> Binary:
    """Reads the code object's metadata note, a MessagePack map in which each of these keys occurs once a kernel."""

    def noted(key: str) -> int:
        packed_key = bytes([0xA0 + len(key)]) + key.encode()
        at = code.find(packed_key)
        if at < 0:
            raise ValueError(f"the code object holds no kernel: its metadata lacks {key}")
        at += len(packed_key)
        width = {0xCC: 1, 0xCD: 2, 0xCE: 4}.get(code[at])  # any other byte is a small number itself
        return int.from_bytes(code[at + 1 : at + 1 + width], "big") if width else code[at]

    return Binary(
        code,
        registers=noted(".vgpr_count"),
        shared_bytes=noted(".group_segment_fixed_size"),
        scratch_bytes=noted(".private_segment_fixed_size"),
        log=log,
    )
