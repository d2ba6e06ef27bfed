"""Plans the merging of partial results."""

from torch import Tensor

from flash_ck.backends.kernels.describe import LSE_AXES, TOKEN_AXES
from flash_ck.backends.kernels.plan import Arguments, Buffer, Planner
from flash_ck.rtc import helpers
from flash_ck.rtc.kernel import dtype_name


def plan_combine(
    planner: Planner,
    out_partial: Buffer,
    lse_partial: Buffer,
    lse_axes: str,
    out: Tensor,
    lse: Tensor,
    offsets: Buffer | None = None,
    remainder_partial: Buffer | None = None,
    remainder: Tensor | None = None,
) -> None:
    """`out_partial` is (splits, entries, tokens, heads, columns). With `offsets`, entry i is sequence i - 1."""
    splits, entries, tokens, heads, _ = out_partial.shape
    arguments = Arguments(
        batch=entries if offsets is None else entries - 2, heads=heads, splits=splits, max_queries=tokens
    )
    arguments.numbers["log2_split_lanes"] = helpers.combine_split_lanes(splits).bit_length() - 1
    arguments.numbers["queries.tokens"] = out.size(-3)
    arguments.pointer("queries.offsets", offsets)
    arguments.view("out_partial", out_partial, f"split {TOKEN_AXES}")
    arguments.view("lse_partial", lse_partial, lse_axes)
    arguments.view("out", planner.given(out), TOKEN_AXES)
    arguments.view("lse", planner.given(lse), LSE_AXES)
    arguments.pointer("remainder_partial", remainder_partial)
    arguments.pointer("lse_remainder", planner.buffer(remainder))
    threads = entries * tokens * heads * -(-out.size(-1) // helpers.COMBINE_CELL) * helpers.combine_split_lanes(splits)
    planner.launch(helpers.combine(dtype_name(out.dtype), out.size(-1)), arguments, -(-threads // helpers.THREADS))


def plan_given_combine(planner: Planner, partials: list[Tensor], out: Tensor, lse: Tensor) -> None:
    """For a caller's own partial outputs and LSEs."""
    plan_combine(planner, planner.given(partials[0]), planner.given(partials[1]), f"split {LSE_AXES}", out, lse)
