"""How a kernel cuts up its work: one row of a tile table."""

from dataclasses import dataclass, field, fields
from typing import Literal


@dataclass(frozen=True)
class Suits:
    """Where a tiling is a good choice. It still works elsewhere, and `tune` may find it better there."""

    rows: int | None = None  # up to this many queries x packed heads
    plain: bool = False  # only without the features that keep more in registers
    light: bool = False  # only with few of them: up to two bytes for each score
    from_queries: int = 0
    reworked: bool = False  # only for values that are widened or transposed on their way: fp8, or column-major


@dataclass(frozen=True, kw_only=True)
class Tiling:
    pipeline: Literal["portable", "hopper"] = "portable"
    queries: int
    keys: int
    waves: int = 4  # portable; Hopper's follow from the tile
    block_size: int = 16  # of the matrix instruction's result
    stages: int = 1  # of streamed tiles in shared memory
    asynchronous: bool = False  # copies skip the registers where they can
    on_demand: bool = False  # a tile is loaded when it is needed and no sooner, which saves the registers that hold it
    occupancy: int = 1  # sets the register budget: waves for each SIMD on AMD, blocks for each SM on NVIDIA

    queries_in_registers: bool = False  # forward
    widens_late: bool = False  # forward, on NVIDIA: an fp8 cache is widened by each wave, after shared memory
    takes_turns: bool = False  # Hopper's forward: ping-pong between the warpgroups
    stages_output: bool = False  # Hopper's forward: out leaves through shared memory and the copy engine

    keys_in_registers: bool = False  # backward, as are the next two
    transposed_images: bool = False  # of q and dout, in place of gathers
    waves_per_key: int = 1

    shared_kib: int = field(default=0, compare=False)  # what it needs, where some of its family have less
    column_major_kib: int = field(default=0, compare=False)  # and with column-major values, whose image is padded
    fp8: bool | None = field(default=None, compare=False)  # only for fp8 products; or, if False, never
    suits: Suits = field(default=Suits(), compare=False)

    @property
    def name(self) -> str:
        """Such as "portable 128x64 waves=8 asynchronous". Tuning results refer to a tiling by this."""
        words = [self.pipeline, f"{self.queries}x{self.keys}"]
        for option in fields(self)[3:]:
            value = getattr(self, option.name)
            if option.compare and value != option.default:
                words.append(option.name if value is True else f"{option.name}={value}")
        return " ".join(words)

    @property
    def resident_blocks(self) -> int:
        """About how many blocks a compute unit runs at once."""
        if self.pipeline == "hopper" or self.widens_late:
            return self.occupancy
        return max((4 if self.stages > 2 else 8) // self.waves, 1)


@dataclass(frozen=True)
class Tier:
    """The tilings for head dims up to these, best first."""

    head_dim: int
    value_dim: int
    tilings: tuple[Tiling, ...]


def tier(head_dim: int, *tilings: Tiling, value_dim: int = 0) -> Tier:
    return Tier(head_dim, value_dim or head_dim, tilings)


@dataclass(frozen=True)
class Tables:
    """A problem takes the first tier that holds its head dims."""

    forward: tuple[Tier, ...]
    backward: tuple[Tier, ...]


PLAIN = Suits(plain=True)
LIGHT = Suits(light=True)
DECODE = Suits(rows=16)
SHORT = Suits(rows=64)
