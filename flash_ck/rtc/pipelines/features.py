"""What a kernel is to compute, as far as that decides which kernel it is: the fields of a Problem."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from flash_ck.limits import MAX_FORWARD_HEAD_DIM, MAX_HEAD_DIM, NARROW_HEAD_DIM, SCALED_HEAD_DIM, SCALED_VALUE_DIM
from flash_ck.rtc.toolchain.kernel import dtype_name

HALVES = ("float16", "bfloat16")
FP8 = ("float8_e4m3fn", "float8_e4m3fnuz")

_ACCEPTED: dict[str, tuple[object, ...]] = {
    "op": ("fwd", "splitkv", "bwd", "jvp"),
    "dtype": (*HALVES, *FP8, "float32"),
    "cache_dtype": (*HALVES, *FP8, "float32"),
    "bias_dtype": (None, *HALVES, "float32"),
    "mask_dtype": (None, "bool", "int8", "uint8", "int32", "int64"),
    "sink_dtype": (None, *HALVES, "float32"),
    "key_load_bytes": (1, 2, 4, 8, 16),
    "value_load_bytes": (1, 2, 4, 8, 16),
    "bias_gradient": (None, "stored", "summed"),
}


def _of_scores(default: bool | None, argument: str, config: str) -> Any:
    """A feature that both passes apply to each score: a flag, or with a default of None a tensor's dtype.

    It follows this `argument` of a call, and is this member of a kernel's Config.
    """
    return field(default=default, metadata={"argument": argument, "config": config})


class MaskFunction(NamedTuple):
    """What a lister needs of a `mask_mod`."""

    bounds: str  # the C++ of `struct MaskBounds`
    terms: int
    reads_batch: bool
    reads_head: bool
    grain: tuple[int, int]  # the queries and keys of the blocks that it shows or hides as one; 0 if it has none
    alone: bool  # there is no `score_mod` beside it


@dataclass(frozen=True, kw_only=True)
class Features:
    op: str  # "fwd"; "splitkv", which writes fp32 partial results; "bwd"; or "jvp", which carries tangents
    dtype: object  # of q
    head_dim: int
    value_dim: int = 0  # 0 is head_dim
    cache_dtype: object = None  # of k and v; None is dtype
    tf32: bool = False  # fp32 products may round their operands to TF32, as NVIDIA's then do

    softcap: bool = _of_scores(False, "softcap", "kSoftcap")
    alibi: bool = _of_scores(False, "alibi_slopes", "kAlibi")
    dropout: bool = _of_scores(False, "dropout_p", "kDropout")
    descale: bool = False
    bias_dtype: object = _of_scores(None, "bias", "Bias")
    mask_dtype: object = _of_scores(None, "attn_mask", "Mask")
    sink_dtype: object = None
    aligned_bias: bool = True  # its rows are contiguous, and whole aligned runs of 8 elements
    aligned_mask: bool = True
    mods: str = ""  # the C++ of `struct Mods`

    page_size: int = 0  # 0 is not paged
    column_major_values: bool = False
    # Below 16, rows need only that alignment, and have `key_columns` or `value_columns` elements. At one element's
    # size, they may have any stride.
    key_load_bytes: int = 16
    value_load_bytes: int = 16
    max_logits: bool = False  # the forward pass also writes each query's largest
    packed_heads: int = 1  # how many query heads of one KV head may share a tile
    # The keys' first `value_dim` columns are the values. The parameter `k` holds only their other columns.
    shared_values: bool = False
    # The parameter `v` points at rows of 656 bytes: 512 fp8 values, an fp32 scale for each 128, and 64 bf16 columns.
    scaled_rows: bool = False
    indexed: bool = False  # each query has its own list of keys

    bias_gradient: str | None = None  # "stored" in the bias's dtype, or "summed" into fp32
    deterministic: bool = False
    split_heads: bool = False  # a KV head's work is shared out, and dk and dv are fp32 partial results

    # The inputs that have a tangent in a "jvp".
    q_tangent: bool = False
    k_tangent: bool = False
    v_tangent: bool = False
    bias_tangent: bool = False

    # These never change a kernel. They order the solutions, and tell tuning results apart.
    causal: bool = False
    seqlen_q: int = 4096
    seqlen_k: int = 4096

    # Only the library's own launches have these, and tuning results do not tell them apart.
    _short: bool = field(default=False, repr=False)  # the tiles for short sequences may serve it
    _most_rows: int = field(default=0, repr=False)  # of a tile, where taller ones would leave much of the GPU idle
    _blocked_bias: bool = field(default=False, repr=False)  # it has been copied into the order of the registers
    _band_heads: int = field(default=1, repr=False)  # that may share a tile, to make it narrower across a band
    _window: int = field(default=0, repr=False)  # a bound on the width of a narrow one
    _listed: bool = field(default=False, repr=False)
    _mask_function: MaskFunction | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "value_dim", self.value_dim or self.head_dim)
        object.__setattr__(self, "cache_dtype", self.cache_dtype or self.dtype)
        for each in fields(self):
            name, value = each.name, getattr(self, each.name)
            if name.endswith("dtype") and value is not None:
                object.__setattr__(self, name, value := dtype_name(value))
            if name in _ACCEPTED and value not in _ACCEPTED[name]:
                raise ValueError(f"{name} must be one of {_ACCEPTED[name]}, got {value!r}")
        self._check_combination()
        self._check_tangents()

    def _check_combination(self) -> None:
        step = 16 if self.cache_dtype in FP8 else 8
        widest_key = MAX_HEAD_DIM if self.op == "bwd" else MAX_FORWARD_HEAD_DIM
        if self.op == "bwd" and self.dtype == "float32" and max(self.head_dim, self.value_dim) > NARROW_HEAD_DIM:
            raise ValueError(f"flash_ck's backward pass in float32 needs head dims up to {NARROW_HEAD_DIM}")
        if self.tf32 and self.dtype != "float32":
            raise ValueError(f"tf32 needs a dtype of float32, got {self.dtype}")
        for name, most in (("head_dim", widest_key), ("value_dim", MAX_HEAD_DIM)):
            if (dim := getattr(self, name)) % step or not 0 < dim <= most:
                raise ValueError(f"{name} must be a multiple of {step} up to {most}, got {dim}: pad with zeros")
        if self.cache_dtype != self.dtype and (self.dtype in FP8 or self.cache_dtype not in FP8):
            raise ValueError(f"cache_dtype must be dtype, or fp8 under a wider dtype, got {self.cache_dtype}")
        if self.packed_heads < 1 or (self.packed_heads > 1 and self.dropout):
            raise ValueError(f"packed_heads must be 1 with dropout, and never less, got {self.packed_heads}")
        if self.page_size < 0:
            raise ValueError(f"page_size must not be negative, got {self.page_size}")
        if self.column_major_values and (
            self.page_size or self.cache_dtype not in HALVES or self.value_load_bytes < 16
        ):
            raise ValueError("column_major_values needs 16-bit values that are not paged, and no value_load_bytes")
        if self.column_major_values and (self.indexed or max(self.head_dim, self.value_dim) > NARROW_HEAD_DIM):
            raise ValueError(f"column_major_values needs head dims up to {NARROW_HEAD_DIM}, and is not indexed")
        least = 16 if self.op == "bwd" else 1 if self.cache_dtype in FP8 else 2 if self.dtype in HALVES else 4
        if (given := min(self.key_load_bytes, self.value_load_bytes)) < least:
            raise ValueError(f"key_load_bytes and value_load_bytes must be at least {least} here, got {given}")
        if self.bias_gradient and not self.bias_dtype:
            raise ValueError("bias_gradient needs a bias_dtype")
        if self.op == "bwd" and (self.cache_dtype in FP8 or self.page_size or self.column_major_values):
            raise ValueError('op "bwd" takes no fp8, page_size or column_major_values')
        if self.op == "bwd" and (self.shared_values or self.indexed):
            raise ValueError('op "bwd" is neither indexed nor takes shared_values')
        if self.shared_values and (self.value_dim > self.head_dim or self.loads_pieces or self.column_major_values):
            raise ValueError("shared_values needs a value_dim of at most head_dim, and rows of whole 16-byte cells")
        scaled = (True, "bfloat16", "float8_e4m3fn", SCALED_HEAD_DIM, SCALED_VALUE_DIM)
        if (
            self.scaled_rows
            and (self.shared_values, self.dtype, self.cache_dtype, self.head_dim, self.value_dim) != scaled
        ):
            raise ValueError(f"scaled_rows needs shared_values, dtype, cache_dtype, head_dim and value_dim of {scaled}")

    def _check_tangents(self) -> None:
        if self.op != "jvp":
            if self.q_tangent or self.k_tangent or self.v_tangent or self.bias_tangent:
                raise ValueError(f'a tangent needs the op "jvp", got {self.op!r}')
            return
        if self.bias_tangent and not self.bias_dtype:
            raise ValueError("bias_tangent needs a bias_dtype")
        if max(self.head_dim, self.value_dim) > NARROW_HEAD_DIM:
            raise ValueError(f'op "jvp" needs head dims up to {NARROW_HEAD_DIM}')
        for_inference = (self.page_size, self.shared_values, self.indexed, self.descale, self.packed_heads > 1)
        if self.reworks_values or any(for_inference):
            raise ValueError('op "jvp" takes no fp8, pages, indices, shared values, packed heads or unusual layouts')

    @property
    def output_dtype(self) -> object:
        return "bfloat16" if self.dtype in FP8 else self.dtype

    @property
    def mods_source(self) -> str:
        """`mods`, with functions that are as exact as the dtype."""
        return self.mods.replace("fast_tanh(", "precise_tanh(") if self.dtype == "float32" else self.mods

    @property
    def loads_pieces(self) -> bool:
        return min(self.key_load_bytes, self.value_load_bytes) < 16

    @property
    def reworks_values(self) -> bool:
        """Whether they are widened, transposed or pieced together on their way."""
        return self.cache_dtype in FP8 or self.column_major_values or self.loads_pieces

    @property
    def loads_mask(self) -> bool:
        """Whether the main kernel holds a tile of `attn_mask`."""
        return self.mask_dtype is not None and not self._listed

    @property
    def bytes_held(self) -> int:
        """Roughly what the features keep in registers for each score. A load fills at least a register."""

        def loaded(dtype: object, packed: bool) -> int:
            if dtype is None:
                return 0
            itemsize = {"float32": 4, "int32": 4, "int64": 8}.get(str(dtype), 2)
            return itemsize if packed else max(itemsize, 4)

        in_runs = self.op != "bwd" and not self.indexed
        pairwise = loaded(self.bias_dtype, self._blocked_bias or (in_runs and self.aligned_bias))
        pairwise *= 1 + self.bias_tangent
        pairwise += self.loads_mask * loaded(self.mask_dtype, in_runs and self.aligned_mask)
        runs_mods = bool(self.mods) and not (self._listed and self._mask_function and self._mask_function.alone)
        return pairwise + self.dropout + runs_mods + (self.softcap and self.op in ("bwd", "jvp"))

    @classmethod
    def score_fields(cls, call: Any) -> dict[str, Any]:
        """The fields that follow a call's arguments, each of which is a number, a tensor or None."""
        found = {}
        for each in (each for each in fields(cls) if each.metadata):
            given = getattr(call, each.metadata["argument"])
            dtype = getattr(given, "dtype", None)
            found[each.name] = dtype if each.default is None else dtype is not None or bool(given)
        return found

    def score_config(self) -> tuple[dict[str, object], dict[str, int]]:
        """Their types and values in a kernel's Config."""
        types: dict[str, object] = {}
        values: dict[str, Any] = {
            "kAlignedBias": self.aligned_bias and not self.indexed,
            "kBlockedBias": self._blocked_bias,
            "kAlignedMask": self.aligned_mask and not self._listed and not self.indexed,
            "kListed": self._listed,
        }
        for each in (each for each in fields(self) if each.metadata):
            (types if each.default is None else values)[each.metadata["config"]] = getattr(self, each.name)
        return types, values
