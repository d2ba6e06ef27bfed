"""Plans the backward pass."""

from flash_ck.backends.calls import Attention, Gradients
from flash_ck.backends.kernels import describe
from flash_ck.backends.kernels.describe import LSE_AXES, PAIR_AXES, TOKEN_AXES
from flash_ck.backends.kernels.plan import Planner

_TYPICAL_KEYS = 128  # in a tile


def choose_head_splits(call: Attention, units: int) -> int:
    """A block sums dk and dv over a KV head's query heads. With too few blocks, several share the heads out."""
    group = call.q.size(-2) // call.k.size(-2)
    if group == 1:
        return 1
    sizes = describe.sizes_of(call)
    blocks = max(sizes.key_slots(_TYPICAL_KEYS) * sizes.kv_heads, 1)
    # Two rounds of blocks are the fewest that can even out a causal mask's triangle.
    return next((splits for splits in range(1, group) if group % splits == 0 and blocks * splits >= 1.9 * units), group)


def scores_shape(call: Attention) -> tuple[int, ...]:
    """That of a bias with an element for every score."""
    sizes = describe.sizes_of(call)
    if sizes.packed_queries:
        return sizes.heads, sizes.queries, call.max_seqlen_k
    return sizes.batch, sizes.heads, sizes.queries, sizes.keys


def plan_backward(planner: Planner, call: Attention, gradients: Gradients) -> None:
    """With head splits, dk and dv have a first axis of fp32 partial results. A dbias that is broadcast is fp32."""
    sizes, (longest_q, longest_k) = describe.sizes_of(call), describe.longest(call)
    splits = gradients.dk.size(0) if gradients.dk.dim() > call.k.dim() else 1
    dbias = gradients.dbias
    problem = describe.problem_of(
        call,
        "bwd",
        seqlen_q=longest_q,
        seqlen_k=longest_k,
        bias_gradient=None if dbias is None else "stored" if dbias.shape == scores_shape(call) else "summed",
        deterministic=gradients.deterministic,
        split_heads=splits > 1,
    )
    solution = planner.choose(problem)

    arguments = describe.attention_arguments(planner, call)
    partial_axes = "split token head column" if sizes.packed_keys else f"split {TOKEN_AXES}"
    for names, axes in (
        (("out", "dout", "dq"), TOKEN_AXES),
        (("dk", "dv"), partial_axes),
        (("lse", "dlse", "delta"), LSE_AXES),
        (("dbias",), PAIR_AXES),
    ):
        for name in names:
            arguments.view(name, planner.buffer(getattr(gradients, name)), axes)
    arguments.pointer("lse_remainder", planner.buffer(gradients.lse_remainder))
    for name, size in solution.workspaces(sizes).items():
        arguments.pointer(name, planner.workspace(size // 4))

    # A block streams q and dout, and adds to fp32 dq. Half of the L2 for those timed best, unless blocks take turns.
    head_bytes = longest_q * (6 * problem.head_dim + 2 * problem.value_dim) * (1 if problem.deterministic else 2)
    sweep = describe.heads_per_sweep(
        call, planner.device.target, head_bytes=head_bytes, sharing=1, evens_out=problem.deterministic
    )
    (prepare, _, finish), (query_tiles, items, _) = solution.kernels, solution.blocks(sizes, splits)
    planner.launch(prepare, arguments, query_tiles)
    mapped = {"q": call.q, "k": call.k, "v": call.v, "dout": gradients.dout}
    planner.launch_solution(solution, arguments.copy(splits=splits, heads_per_sweep=sweep), items, mapped)
    planner.launch(finish, arguments.copy(work_items=query_tiles), query_tiles)
