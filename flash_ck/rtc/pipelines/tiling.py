"""How a kernel cuts up its work: one row of a tile table."""

import math
from dataclasses import dataclass, field, fields

from flash_ck._C import SHORT_KEYS
from flash_ck.limits import MAX_FORWARD_HEAD_DIM
from flash_ck.rtc.pipelines.features import Features


@dataclass(frozen=True)
class Suits:
    """Where a tiling is a good choice. It still works elsewhere, and `tune` may find it better there."""

    rows: int | None = None  # up to this many queries x packed heads
    keys: int | None = None  # only for up to this many keys; and forward, as few queries unless `from_queries` is set
    plain: bool = False  # only without the features that keep more in registers
    light: bool = False  # only with few of them: up to two bytes for each score
    causal: bool = True
    window_per_head: int = 0  # only for windows up to this wide, for each head that is packed along the band
    from_keys: int = 0  # that a query sees
    to_keys: float = math.inf
    from_queries: int = 0
    reworked: bool = False  # only for values that are widened or transposed on their way: fp8, or column-major
    pages: int = 1  # only for page sizes that are multiples of this; with 0, for none
    dropout: bool = True
    blocked_bias: bool = False  # a bias in blocks does not count as one of those features
    head_dim: int = MAX_FORWARD_HEAD_DIM  # only up to this

    def rank(self, problem: Features) -> int:
        """-1 for a tiling made for so few keys, 0 for so few queries, 1 for one that suits, and 2 for the rest."""
        held = problem.bytes_held
        if self.blocked_bias and problem._blocked_bias:
            held -= 2
        if max(problem.head_dim, problem.value_dim) > self.head_dim:
            return 2
        if (problem.causal and not self.causal) or problem.seqlen_k > self.to_keys:
            return 2
        if (problem._window or problem.seqlen_k) < self.from_keys:
            return 2
        if self.window_per_head and not 0 < problem._window <= self.window_per_head * problem._band_heads:
            return 2
        if self.reworked and not problem.reworks_values:
            return 2
        if problem.page_size and (not self.pages or problem.page_size % self.pages):
            return 2
        if problem.dropout and not self.dropout:
            return 2
        if self.keys is not None:
            queries = problem.seqlen_q
            fits = queries >= self.from_queries if self.from_queries else problem.op == "bwd" or queries <= SHORT_KEYS
            return -1 if problem._short and problem.seqlen_k <= self.keys and fits and not (self.plain and held) else 2
        if self.rows is not None:
            rows = (1 if problem.indexed else problem.seqlen_q) * problem.packed_heads
            return 0 if min(rows, problem._most_rows or rows) <= self.rows else 2
        return 2 if (self.plain and held) or (self.light and held > 2) or problem.seqlen_q < self.from_queries else 1


@dataclass(frozen=True, kw_only=True)
class Tiling:
    queries: int
    keys: int
    waves: int = 4  # portable; Hopper's follow from the tile
    block_size: int = 16  # of the matrix instruction's result
    stages: int = 1  # of streamed tiles in shared memory
    asynchronous: bool = False  # copies skip the registers where they can
    on_demand: bool = False  # a tile is loaded when it is needed and no sooner, which saves the registers that hold it
    occupancy: int = 1  # sets the register budget: waves for each SIMD on AMD, blocks for each SM on NVIDIA

    queries_in_registers: bool = False  # forward
    # Forward: it reads the block table a tile early, and fetches past its last tile to spare the loop a branch.
    looks_ahead: bool = field(default=False, compare=False)
    widens_late: bool = False  # forward, on NVIDIA: an fp8 cache is widened by each wave, after shared memory
    ping_pong: bool = field(default=False, metadata={"name": "takes_turns"})  # Hopper's forward: between its consumers
    waves_per_query: int = 1  # forward: they share out the columns of the values
    one_buffer: bool = False  # forward: keys and values take turns in shared memory, and queries stay out of it
    optimistic: bool = False  # Hopper's forward: most tiles seek no maximum
    query_stages: int = 1  # Hopper's forward: with two, the next item's queries are there in time
    stages_output: bool = False  # Hopper's forward: out leaves through shared memory and TMA

    keys_in_registers: bool = False  # and their values. Backward, as are the next three
    values_in_registers: bool = False  # the values alone
    transposed_images: bool = False  # of q and dout, in place of gathers
    waves_per_key: int = 1
    query_slices: int = field(default=1, compare=False)  # on NVIDIA: so many of those waves share out the scores
    spreads_dq: bool = field(default=False, compare=False)  # its atomics go between the next products' instructions
    whole: bool = False  # a block takes all of a sequence's keys, and the pass is one launch

    # Its waves wait for one another, so along a band it is best filled with few queries of several heads.
    packs_bands: bool = field(default=False, compare=False)
    shared_kib: int = field(default=0, compare=False)  # what it needs, where some of its family have less
    column_major_kib: int = field(default=0, compare=False)  # and with column-major values, whose image is padded
    fp8: bool | None = field(default=None, compare=False)  # only for fp8 products; or, if False, never
    shared_values: bool = field(default=False, compare=False)  # only where one tile holds both keys and values
    # From this `bytes_held` on, it is chosen only once it is built: see spills.py.
    may_spill_from: float = field(default=math.inf, compare=False)
    suits: Suits = field(default=Suits(), compare=False)

    @property
    def name(self) -> str:
        """Such as "128x64 waves=8 asynchronous". Tuning files hold these, so a field keeps the name that it had."""
        words = [f"{self.queries}x{self.keys}"]
        for option in fields(self)[2:]:
            name, value = option.metadata.get("name", option.name), getattr(self, option.name)
            if option.compare and value != option.default:
                words.append(name if value is True else f"{name}={value}")
        return " ".join(words)

    @property
    def few_queries(self) -> bool:
        return self.suits.rows is not None

    def rank(self, problem: Features) -> tuple[int, float]:
        """Under a mask of blocks, a tile that straddles several is visited for any one of them."""
        grain = problem._mask_function.grain if problem._listed and problem._mask_function else (0, 0)
        sides = zip((self.tile_queries(problem), self.keys), grain, strict=True)
        blocks = math.prod((side + block - math.gcd(side, block)) / block for side, block in sides if block)
        return 2 if 0 < problem._most_rows < self.queries else self.suits.rank(problem), blocks

    def tile_queries(self, problem: Features) -> int:
        return 1 if problem.indexed else self.queries // self.packed_heads(problem)

    def packed_heads(self, problem: Features) -> int:
        """As many of the problem's as divide them and fit."""
        most = max(problem.packed_heads, problem._band_heads if self.packs_bands and problem.causal else 1)
        return max(count for count in range(1, min(most, self.queries) + 1) if most % count == 0)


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


@dataclass(frozen=True)
class JvpTables:
    halves: tuple[Tier, ...]
    fp32: tuple[Tier, ...]


PLAIN = Suits(plain=True)
LIGHT = Suits(light=True)
DECODE = Suits(rows=16)
SHORT = Suits(rows=64)
