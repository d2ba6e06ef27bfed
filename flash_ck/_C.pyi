"""The binding: it works out how large a call's launches are, and makes them. It links neither torch nor a driver."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from torch import Tensor

COUNTER_SLOTS: int
HELPER_THREADS: int
PREPARING_WAVES: int
COMBINE_COLUMNS: int
SUBNORMAL_GAIN: int
SHORT_KEYS: int
NARROW_HEAD_DIM: int
MAX_SPLITS: int
MAX_TOKENS: int
MAX_SEQUENCE_HEADS: int

# Drivers

class Kernel:
    """A kernel that is ready to launch."""

    def launch(self, params: bytes, blocks: int, threads: int, stream: int, /) -> None: ...
    def counter_slot(self, stream: int, /) -> int:
        """One of its work counters that no launch on another stream uses, or -1."""

def simulated_kernel(path: str | os.PathLike[str], /) -> Kernel:
    """The kernel in a shared object that exports `flash_ck_simulate`."""

class Driver:
    def load(self, code: bytes, name: str, device: int, shared_bytes: int, pdl: bool = False) -> Kernel:
        """Loads a code object for good. Every launch gets `shared_bytes` of dynamic shared memory.

        With `pdl`, the kernel waits for the one before it by itself, and is a programmatic dependent launch.
        """

class CudaDriver(Driver):
    def __init__(self, path: str, /) -> None: ...

class HipDriver(Driver):
    def __init__(self, path: str, /) -> None: ...
    def register_host(self, address: int, size: int, /) -> int:
        """Lets kernels reach a range of host memory, and returns its address on the device."""
    def unregister_host(self, address: int, /) -> None: ...
    def synchronize(self) -> None: ...
    def device_info(self, device: int, /) -> tuple[str, int]:
        """The target with its features, such as "gfx942:sramecc+:xnack-", and the number of compute units."""

# Arithmetic: see csrc/binding/plan/

def layout(name: str, /) -> tuple[bytes, list[tuple[str, int, str]]]:
    """A struct of params.h: its defaults, and each leaf's dotted name, offset and `struct` format, in order."""

def query_class(queries: int, /) -> int: ...
def key_class(keys: int, /) -> int: ...
def choose_splits(solution: Tiles, tiles: int, keys: int, units: int, ragged: bool, /) -> int: ...

class Sizes:
    def __init__(
        self, batch: int, heads: int, kv_heads: int, queries: int, keys: int, packed_queries: bool, packed_keys: bool
    ) -> None: ...
    def query_slots(self, tile: int, /) -> int: ...
    def key_slots(self, tile: int, /) -> int: ...

class Listing:
    def __init__(
        self, tile_scores: int, terms: int = 0, reads_batch: bool = False, reads_head: bool = False
    ) -> None: ...

class Tiles:
    def __init__(
        self,
        queries: int,
        keys: int,
        packed_heads: int,
        head_dim: int,
        dq_columns: int,
        stages: int,
        resident_blocks: int,
        few_queries: bool,
        persistent: bool,
        folds_statistics: bool,
        deterministic: bool,
        whole: bool,
        bias_block: int,
        listing: Listing | None,
        **tensor_boxes: Sequence[int],
    ) -> None: ...
    def query_tiles(self, sizes: Sizes, /) -> int: ...
    def key_tiles(self, sizes: Sizes, /) -> int: ...
    def backward_workspaces(self, sizes: Sizes, /) -> list[int]: ...

# Calls

_Record = TypeVar("_Record")

def with_native_constructor(named_tuple: type[_Record], /) -> type[_Record]:
    """The same class, which now takes a fraction of the time to call."""

def getenv(name: str, /) -> str | None:
    """`os.environ` takes a microsecond to find that a variable is not set."""

def load_bytes(rows: Tensor, /) -> int:
    """How much of a row one load can take: 16 at most, and 0 if the kernels cannot read it in place at all."""

def is_column_major(values: Tensor, /) -> bool: ...

class Gpu:
    def __init__(
        self, units: int, wave_size: int, xcds: int, l2_bytes: int, max_grid_threads: int, bytes_per_clock: float
    ) -> None: ...

_Loaded: TypeAlias = dict[str, tuple[Kernel, int]]  # by role, with the threads of their blocks

class Catalogue(Protocol):
    """What a launcher asks once for each kind of call."""

    records: list[list[Any]]  # each of which receives every solution that is launched

    def choose(
        self, call: Any, fields: dict[str, Any], batch_invariant: bool, many_sequences: bool, /
    ) -> tuple[Any, Tiles]:
        """A solution. `fields` are those of its Problem that follow from lengths and layouts."""
    def allows_tf32(self) -> bool:
        """This alone is asked at every call, if it is in fp32."""
    def load(self, solution: Any, /) -> _Loaded: ...
    def append(self, call: Any, /) -> _Loaded: ...
    def combine(self, out: Tensor, /) -> _Loaded: ...
    def fill(self, out: Tensor, /) -> _Loaded: ...
    def refine_delta(self) -> _Loaded: ...
    def sink_gradient(self, sink: Tensor, /) -> _Loaded: ...
    def block_table(self) -> _Loaded: ...
    def random_bytes(self) -> _Loaded: ...

class Launcher:
    """The methods of `backends.protocol.Backend`, for any thread. Each tells whether it ran.

    It does not if the call has to be made to conform, unless it is told to take the call `as_it_is`. Then, if
    the call has `qv`, its q must begin with that.
    """

    def __init__(
        self,
        gpu: Gpu,
        catalogue: Catalogue,
        stream: Callable[[], int],
        allocate: Callable[[int], Tensor],
        address_of: Callable[[Tensor], int] | None = None,
    ) -> None:
        """`address_of` is for a device that has the tensors at other addresses than their own."""
    def forward(
        self,
        call: Any,
        out: Tensor,
        lse: Tensor | None,
        random_bytes: Tensor | None,
        as_it_is: bool,
        /,
    ) -> bool: ...
    def backward(self, call: Any, gradients: Any, as_it_is: bool, /) -> bool: ...
    def jvp(self, call: Any, out: Tensor, lse: Tensor, tangents: Any, /) -> None:
        """Takes all of them as they are."""
    def append(self, call: Any, rotated_q: Tensor | None, /) -> bool: ...
    def combine(self, out_partial: Tensor, lse_partial: Tensor, out: Tensor, lse: Tensor, /) -> None: ...
    def fill(self, out: Tensor, value: float, sums: Tensor | None, /) -> None:
        """`out` becomes `value` plus the fp32 `sums`. Both are contiguous."""
    def refine_delta(self, out: Tensor, magnified: Tensor, dout: Tensor, delta: Tensor, /) -> None:
        """`magnified` is the fp16 `out`, as it comes with a gain of `SUBNORMAL_GAIN`."""
    def sink_gradient(self, sink: Tensor, lse: Tensor, delta: Tensor, dsink: Tensor, /) -> None: ...
    def block_table(self, lists: Sequence[tuple[Tensor, Tensor]], table: Tensor, /) -> None: ...

def forget_choices() -> None:
    """Has every launcher ask its catalogue again."""

def separate_workspaces(on: bool, /) -> bool:
    """Gives each workspace an allocation of its own, where a sanitizer sees an overrun. Returns the setting before."""

class Verdicts:
    """The calls that requests of each kind have become. See csrc/binding/python/verdicts.h."""

    def __init__(self, request_type: type, call_type: type, plain_tensor_types: tuple[type, ...], /) -> None: ...
    def recall(self, request: Any, context: object, /) -> Any:
        """The request's call, or None. `context` is whatever else the checks depend on, and is never freed."""
    def remember(self, request: Any, context: object, call: Any, /) -> None: ...
