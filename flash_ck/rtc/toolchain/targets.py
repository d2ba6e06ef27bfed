"""The GPUs that the kernels build for."""

import re
from dataclasses import dataclass

_OCP, _FNUZ = "float8_e4m3fn", "float8_e4m3fnuz"


@dataclass(frozen=True)
class Target:
    arch: str  # as the compiler names it
    family: str  # whose tile tables it uses
    wave_size: int
    shared_kib: int  # that one block may have
    fp8: str | None = None  # the dialect of its fp8 matrix instructions
    xcds: int = 1  # that blocks are dealt to in rotation, each with an L2 of its own
    l2_mib: int = 4  # that a launch can count on, across the XCDs

    @property
    def has_pdl(self) -> bool:
        """Whether its kernels begin by waiting for the kernel before them, as programmatic dependent launches do."""
        return self.vendor == "cuda" and int(self.arch[3:].rstrip("a")) >= 90

    def refusal(self, dtype: object) -> str | None:
        """Why it cannot multiply a q of the dtype that has this name."""
        if dtype not in (_OCP, _FNUZ) or dtype == self.fp8:
            return None
        instead = f"it has them for {self.fp8}" if self.fp8 else "use a 16-bit q over the fp8 k and v"
        return f"{self.arch} has no matrix instructions for a q of dtype {dtype}; {instead}"

    @property
    def vendor(self) -> str:
        return "hip" if self.arch.startswith("gfx") else "cuda"


_TARGETS = {
    target.arch: target
    for target in (
        Target("gfx90a", "cdna2", wave_size=64, shared_kib=64, l2_mib=8),
        Target("gfx942", "cdna3", wave_size=64, shared_kib=64, fp8=_FNUZ, xcds=8, l2_mib=32),
        Target("gfx950", "cdna4", wave_size=64, shared_kib=160, fp8=_OCP, xcds=8, l2_mib=32),
        *(Target(f"gfx11{model}", "rdna3", wave_size=32, shared_kib=64) for model in ("00", "01", "02", "03")),
        *(Target(f"gfx11{model}", "rdna3", wave_size=32, shared_kib=64) for model in ("50", "51", "52", "53")),
        *(Target(f"gfx12{model}", "rdna4", wave_size=32, shared_kib=64) for model in ("00", "01")),
        Target("sm_80", "ampere", wave_size=32, shared_kib=163, l2_mib=24),
        Target("sm_86", "ampere", wave_size=32, shared_kib=99),
        Target("sm_87", "ampere", wave_size=32, shared_kib=163),
        Target("sm_89", "ampere", wave_size=32, shared_kib=99, fp8=_OCP, l2_mib=24),
        Target("sm_90a", "hopper", wave_size=32, shared_kib=227, fp8=_OCP, l2_mib=32),
        *(Target(f"sm_{n}", "ampere", wave_size=32, shared_kib=227, fp8=_OCP, l2_mib=32) for n in (100, 103, 110)),
        *(Target(f"sm_{n}", "ampere", wave_size=32, shared_kib=99, fp8=_OCP, l2_mib=24) for n in (120, 121)),
    )
}


def find_target(name: str) -> Target:
    """Takes a device's own name too, such as "gfx942:sramecc+:xnack-" or "sm_90"."""
    arch = re.sub(r"^sm_90$", "sm_90a", name.partition(":")[0])
    if arch not in _TARGETS:
        raise ValueError(f"flash_ck has no kernels for the target {name!r}; it has them for {', '.join(_TARGETS)}")
    return _TARGETS[arch]
