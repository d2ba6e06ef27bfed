"""A code object's instructions, by the port that issues them and the work that they stand for."""

import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass

LANES = 64  # of a CDNA wave

# For each port, its kinds of instruction. The first pattern that fits decides.
_KINDS = {
    "vector": {
        "matrix": r"v_(mfma|wmma)",
        "transcendental": r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_",
        "packed": r"v_pk_\w+_[fb]32|v_dot",
        "vector": r"v_",
    },
    "lds": {"lds write": r"ds_(write|store|add)", "lds read": r"ds_"},
    "memory": {
        "spill": r"scratch_",
        "load": r"(buffer|global|flat)_load",
        "atomic": r"(buffer|global|flat)_atomic",
        "store": r"(buffer|global|flat)_",
    },
    "none": {
        "wait": r"s_wait",
        "barrier": r"s_barrier",
        "priority": r"s_setprio",
        "nop": r"s_nop",
        "hint": r"s_delay|s_clause",
        "branch": r"s_c?branch",
    },
    "scalar": {"scalar load": r"s_(buffer_)?load", "scalar": r""},
}


@dataclass(frozen=True)
class Instruction:
    text: str
    kind: str
    port: str
    size: int  # the FLOPs of a product, the bytes that a CDNA wave moves, or the operand of s_nop or s_setprio
    target: int | None = None  # of a branch, as an index into the code

    @property
    def falls_through(self) -> bool:
        return not self.text.startswith(("s_branch", "s_endpgm"))


def decode(text: str, target: int | None = None) -> Instruction:
    opcode = text.split()[0]
    kind, port = next((kind, port) for port in _KINDS for kind, form in _KINDS[port].items() if re.match(form, opcode))
    size = 0
    if shape := re.search(r"_(\d+)x(\d+)x(\d+)", opcode):
        size = 2 * int(shape[1]) * int(shape[2]) * int(shape[3])
    elif kind in ("nop", "priority"):
        size = int(text.split()[1], 0)
    elif port == "lds":
        bits = re.search(r"_[biuf](\d+)", opcode)
        size = LANES * max(4, int(bits[1]) // 8 if bits else 4) * (2 if re.match(r"ds_(read|write)2", opcode) else 1)
    elif port == "memory":
        words = re.search(r"x(\d)", opcode)
        size = LANES * 4 * (int(words[1]) if words else 1)
    return Instruction(text, kind, port, size, target)


def disassemble(code: bytes) -> list[Instruction]:
    """Of a code object that holds one kernel."""
    if not (objdump := shutil.which("llvm-objdump-22") or shutil.which("llvm-objdump")):
        raise SystemExit("llvm-objdump was not found: on Debian, `apt install llvm-22`")
    with tempfile.NamedTemporaryFile() as file:
        file.write(code)
        file.flush()
        listing = subprocess.run([objdump, "-d", file.name], capture_output=True, text=True, check=True).stdout
    rows = re.findall(r"^\s+(\w.*?)\s*// ([0-9A-F]{12}): ([0-9A-F]{8})", listing, re.MULTILINE)
    index = {int(address, 16): i for i, (_, address, _) in enumerate(rows)}

    def target(text: str, address: str, word: str) -> int | None:
        words_ahead = int.from_bytes(bytes.fromhex(word[4:]), "big", signed=True)
        return index[int(address, 16) + 4 + 4 * words_ahead] if re.match(_KINDS["none"]["branch"], text) else None

    return [decode(row[0], target(*row)) for row in rows]
