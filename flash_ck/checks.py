"""Checks and conversions of single arguments. An error names the argument, what is accepted and what was given."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flash_ck.limits import MAX_DIAGONAL, MAX_SCALE, MAX_TOKENS

_MAX_WINDOW = 2**31 - 1  # no key is further than this from a query's diagonal
_MIN_SOFTCAP = 2.0**-80  # ALiBi's terms are divided by it
_MAX_CAP_SLOPE = 2.0**126  # of scale / softcap

HALF = (torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
FP32 = (torch.float32,)
FLOAT = (*HALF, torch.float32)
FLOAT_OR_DOUBLE = (*FLOAT, torch.float64)
INDEX = (torch.int32, torch.int64)
MASK = (torch.bool, torch.int8, torch.uint8, *INDEX)
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)  # any other subclass may watch or change what is done to it

Window = Sequence[int | None] | Tensor | None
Descale = Tensor | float | None
Mod = Callable[..., Any] | None


def output_dtype(q: Tensor) -> torch.dtype:
    dtype = q.dtype
    return torch.bfloat16 if dtype.itemsize == 1 else dtype


def lse_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def lse_shape(q: Tensor) -> tuple[int, ...]:
    shape = q.shape
    return (shape[0], shape[2], shape[1]) if len(shape) == 4 else (shape[1], shape[0])


def axes(name: str, value: Any, layout: tuple[str, ...]) -> torch.Size:
    """The shape of a tensor that has these axes."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    found = value.shape
    if len(found) != len(layout):
        raise ValueError(f"{name} must have shape ({', '.join(layout)}), got {tuple(found)}")
    return found


def tensor(name: str, value: Any, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(str(dtype) for dtype in dtypes)}, got {value.dtype}")
    if value.device != device:
        raise ValueError(f"{name} must be on {device} with the other inputs, got {value.device}")


def shaped(name: str, value: Any, dtypes: tuple[torch.dtype, ...], device: torch.device, shape: Sequence[int]) -> None:
    tensor(name, value, dtypes, device)
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")


def out(value: Any, q: Tensor, v: Tensor) -> None:
    shaped("out", value, (output_dtype(q),), q.device, (*q.shape[:-1], v.shape[-1]))


def broadcasts(name: str, value: Tensor, shape: tuple[int, ...]) -> None:
    sizes = value.shape
    fits = len(sizes) <= len(shape)
    for size, full in zip(sizes[::-1], shape[::-1]):  # noqa: B905 (torch 2.8 compiles any `strict` as True)
        fits = fits and (size == full or size == 1)
    if not fits:
        raise ValueError(f"{name} must broadcast to {shape}, got {tuple(sizes)}")


def per_score(
    name: str, value: Any, dtypes: tuple[torch.dtype, ...], device: torch.device, shape: tuple[int, ...]
) -> Tensor | None:
    """A bias or mask, viewed with as many axes as the scores."""
    if value is None:
        return None
    tensor(name, value, dtypes, device)
    broadcasts(name, value, shape)
    missing = len(shape) - value.dim()
    return value[(None,) * missing] if missing else value


def descale(name: str, value: Descale, device: torch.device, shape: tuple[int, int]) -> Tensor | None:
    if value is None:
        return None
    if not isinstance(value, Tensor):
        return torch.full((), factor(name, value), dtype=torch.float32, device=device)
    tensor(name, value, FP32, device)
    broadcasts(name, value, shape)
    return value


def one_descale(k_descale: Descale, v_descale: Descale) -> None:
    """With `qv`, the values are a part of the keys, and a score has one factor."""
    are_tensors = isinstance(k_descale, Tensor) or isinstance(v_descale, Tensor)
    if not (k_descale is v_descale if are_tensors else k_descale == v_descale):
        raise ValueError("with qv, k_descale and v_descale must be the same tensor or the same number")


def sequence_count(name: str, cu_seqlens: Any, device: torch.device) -> int:
    tensor(name, cu_seqlens, INDEX, device)
    shape = cu_seqlens.shape
    if len(shape) != 1 or shape[0] == 0:
        raise ValueError(f"{name} must have shape (batch + 1,), got {tuple(shape)}")
    return shape[0] - 1


def integer(name: str, value: Any) -> int:
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    if isinstance(value, Tensor):
        if value.numel() == 1 and not value.is_floating_point():
            return value.item()  # type: ignore[return-value]
    elif hasattr(value, "__index__"):
        return operator.index(value)
    raise TypeError(f"{name} must be an integer, got {value!r}")


def real(name: str, value: Any) -> float:
    if not isinstance(value, float):
        if isinstance(value, Tensor) and (value.numel() != 1 or value.requires_grad):
            raise TypeError(f"{name} must be one number that needs no gradient, got {value!r}")
        if not isinstance(value, (int, Tensor)) and not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be a number, got {value!r}")
    value = float(value)
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return value


def factor(name: str, value: Any) -> float:
    """A number that scales fp32 sums, and must leave them room."""
    if not -MAX_SCALE <= (value := real(name, value)) <= MAX_SCALE:
        raise ValueError(f"{name} must be within +-2**100, got {value}")
    return value


def softcap(value: Any, scale: float) -> float:
    """0 for none. In fp32 a huge cap changes no score, and all tiny ones make them equal: so neither need overflow."""
    if not 0 < (cap := real("softcap", value)) <= MAX_SCALE:
        return 0.0
    return max(cap, _MIN_SOFTCAP, abs(scale) / _MAX_CAP_SLOPE)


def max_seqlen(name: str, value: Any) -> int:
    length = integer(name, value)
    if isinstance(value, Tensor):  # a compiler cannot branch on its value
        length = max(length, 0)
    elif length < 0:
        raise ValueError(f"{name} must be at least 0, got {length}")
    return min(length, MAX_TOKENS)


def window(window_size: Any) -> tuple[int, int]:
    if window_size is None:
        return -1, -1
    if not isinstance(window_size, (tuple, list)):
        window_size = window_size.tolist() if hasattr(window_size, "tolist") else window_size
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), got {window_size!r}")
    return _window_side(window_size[0]), _window_side(window_size[1])


def _window_side(bound: Any) -> int:
    if bound is None or bound == -1:
        return -1
    return max(-1, min(integer("window_size", bound), _MAX_WINDOW))


def diagonal(value: Any) -> int | None:
    if isinstance(value, str):
        if value == "bottom_right":
            return None
        if value == "top_left":
            return 0
    elif -MAX_DIAGONAL <= (offset := integer("diagonal", value)) <= MAX_DIAGONAL:
        return offset
    raise ValueError(f"diagonal must be 'bottom_right', 'top_left' or an integer within +-2**30, got {value!r}")


def autocast_dtype(q: Any) -> torch.dtype | None:
    """What autocast wants the inputs in; None when it is off for their device."""
    device_type = "cuda" if isinstance(q, Tensor) and q.is_cuda else "cpu"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def cast(value: Any, dtype: torch.dtype) -> Any:
    """Casts what autocast would, which leaves out fp64 and fp8."""
    return value.to(dtype) if isinstance(value, Tensor) and value.dtype in FLOAT else value
