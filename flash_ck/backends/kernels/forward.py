"""Plans the forward pass: which tiles, how many splits, and the launches that follow."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from flash_ck.backends.calls import Attention
from flash_ck.backends.kernels import conform, describe
from flash_ck.backends.kernels.combine import plan_combine
from flash_ck.backends.kernels.describe import LSE_AXES, PAIR_AXES, TOKEN_AXES
from flash_ck.backends.kernels.plan import Arguments, Planner
from flash_ck.limits import MAX_SPLITS
from flash_ck.rtc import Problem, Solution, helpers
from flash_ck.rtc.kernel import UNLIMITED

_ANY_LENGTH = 1024  # its tiles are good for short sequences and long


def plan_forward(
    planner: Planner, call: Attention, out: Tensor, lse: Tensor, remainder: Tensor | None, random_bytes: Tensor | None
) -> None:
    forward = _Forward(planner, call, out, lse, remainder)
    sizes, longest = forward.sizes, forward.longest_q
    fills_batch = sizes.queries >= sizes.batch * longest
    if call.num_splits == 1 and sizes.packed_queries and not call.dropout_p:
        # Tiles decide the rounding, and this caller wants a sequence's result not to depend on its companions.
        longest, fills_batch = _ANY_LENGTH, False

    # A batch of requests to a cache mixes long prefills with decodes, and each kind gets a launch with its own tiles.
    mixed = sizes.packed_queries and not sizes.packed_keys and not fills_batch
    min_queries = 0
    if mixed and call.num_splits <= 1:
        decode = planner.choose(forward.problem(1))
        if longest > decode.tile_queries:
            forward.launch(decode, max_queries=decode.tile_queries)
            min_queries = decode.tile_queries + 1
    forward.launch(planner.choose(forward.problem(longest)), min_queries=min_queries)

    if random_bytes is not None and random_bytes.numel():
        arguments = forward.arguments.copy(bias_keys=random_bytes.size(-1))
        arguments.view("random_bytes", planner.given(random_bytes), PAIR_AXES)
        planner.launch(helpers.random_bytes(), arguments, sizes.query_slots(1) * sizes.heads)


def packs_heads(seqlen_q: int, *, dropout: bool, paged: bool) -> bool:
    """Beyond 256 queries, a tile's unused rows are too few to pay for losing the copy engine's stores."""
    return not dropout and (seqlen_q <= 256 or paged)


def choose_splits(solution: Solution, tiles: int, keys: int, units: int, *, ragged: bool) -> int:
    """How many ways to split `keys`, so that `tiles` fill the GPU."""
    resident = solution._tiling.resident_blocks
    one_round = units * resident
    if solution._tiling.suits.rows is None:
        return min(max(min(one_round // tiles, keys // 512), 1), MAX_SPLITS)
    # Few queries are bound by memory, and fastest as one round of blocks, which need no combining if unsplit. But a few
    # blocks cannot draw the whole bandwidth, so where some would end late, it takes several rounds of short ones.
    splits = max(min(one_round // tiles, keys // 128), 1)
    ends_thin = tiles * splits < 0.8 * one_round * -(-tiles * splits // one_round)
    if ragged or ends_thin:
        rounds = 2 if resident == 1 and not ends_thin else 4
        splits = max(splits, min(rounds * one_round // tiles, keys // 512))
    return min(splits, MAX_SPLITS)


class _Forward:
    def __init__(self, planner: Planner, call: Attention, out: Tensor, lse: Tensor, remainder: Tensor | None) -> None:
        self.planner, self.call, self.out, self.lse, self.remainder = planner, call, out, lse, remainder
        self.sizes = describe.sizes_of(call)
        self.longest_q, self.longest_k = describe.longest(call)
        self.arguments = describe.attention_arguments(planner, call)
        describe.add_cache(self.arguments, planner, call.k, call.cache_batch_idx, call.block_table)
        self.arguments.pointer("cache.leftpad", planner.buffer(call.leftpad_k))
        self.arguments.view("sink", planner.buffer(call.sink), "head")
        for name in ("q_descale", "k_descale", "v_descale"):
            self.arguments.view(name, planner.buffer(getattr(call, name)), "batch head")

    def problem(self, seqlen_q: int) -> Problem:
        call, paged = self.call, self.call.block_table is not None
        packs = packs_heads(seqlen_q, dropout=call.dropout_p > 0, paged=paged)
        return describe.problem_of(
            call,
            "fwd",
            seqlen_q=seqlen_q,
            seqlen_k=self.longest_k,
            descale=any(descale is not None for descale in (call.q_descale, call.k_descale, call.v_descale)),
            sink_dtype=None if call.sink is None else call.sink.dtype,
            page_size=call.k.size(1) if paged else 0,
            column_major_values=(column_major := conform.is_column_major(call)),
            key_load_bytes=conform.load_bytes(call.k, call.q.size(-1)),
            value_load_bytes=16 if column_major else conform.load_bytes(call.v, self.out.size(-1)),
            packed_heads=self.sizes.heads // self.sizes.kv_heads if packs else 1,
        )

    def launch(self, solution: Solution, *, min_queries: int = 0, max_queries: int = UNLIMITED) -> None:
        """Serves the sequences whose number of queries is within these bounds. With an upper one, each is one tile."""
        planner, call, sizes = self.planner, self.call, self.sizes
        head_groups = sizes.heads // solution.packed_heads
        one_tile = max_queries != UNLIMITED
        slots = sizes.batch + 2 if one_tile else sizes.query_slots(solution.tile_queries)
        # The partial results of a mixed batch have room for its short sequences alone.
        splits, if_alike = (1 if min_queries else call.num_splits), 0
        if not splits:
            splits, if_alike = self._splits(solution, one_tile, slots)
        head_bytes = self.longest_k * (call.k.size(-1) + call.v.size(-1)) * call.k.itemsize
        sharing = head_groups // sizes.kv_heads
        sweep = describe.heads_per_sweep(call, planner.device.target, head_bytes=head_bytes, sharing=sharing)
        arguments = self.arguments.copy(
            splits=splits,
            splits_if_alike=if_alike,
            min_queries=min_queries,
            max_queries=max_queries,
            heads_per_sweep=sweep,
        )

        if splits == 1:
            arguments.view("out", planner.given(self.out), TOKEN_AXES)
            arguments.view("lse", planner.given(self.lse), LSE_AXES)
            arguments.pointer("lse_remainder", planner.buffer(self.remainder))
            self._launch(solution, arguments, slots * head_groups)
            return
        rows = (slots, max_queries) if one_tile else (1 if sizes.packed_queries else sizes.batch, sizes.queries)
        out_partial = planner.workspace(splits, *rows, sizes.heads, self.out.size(-1))
        lse_partial, remainders = (planner.workspace(splits, *rows, sizes.heads) for _ in range(2))
        arguments.view("out", out_partial, f"split {TOKEN_AXES}")
        arguments.view("lse", lse_partial, "split batch token head")
        arguments.pointer("lse_remainder", remainders)
        # A packed launch counts its tokens straight through the entries.
        arguments.numbers |= {"out.token": out_partial.strides[2], "lse.token": lse_partial.strides[2]}
        self._launch(
            replace(solution, problem=replace(solution.problem, op="splitkv")), arguments, slots * head_groups * splits
        )
        offsets = planner.buffer(call.cu_seqlens_q) if one_tile else None
        plan_combine(
            planner,
            out_partial,
            lse_partial,
            "split batch token head",
            self.out,
            self.lse,
            offsets,
            remainders,
            self.remainder,
        )

    def _launch(self, solution: Solution, arguments: Arguments, items: int) -> None:
        mapped = {"q": self.call.q, "k": self.call.k, "v": self.call.v, "out": self.out}
        self.planner.launch_solution(solution, arguments, items, mapped)

    def _splits(self, solution: Solution, one_tile: bool, slots: int) -> tuple[int, int]:
        """How many splits; and how many of them to use if the device finds the lengths alike, or 0 for all."""
        call, batch = self.call, self.sizes.batch
        live_slots = batch if one_tile else min(slots, batch * -(-self.longest_q // solution.tile_queries))
        tiles = max(live_slots, 1) * self.sizes.heads // solution.packed_heads
        keys = self.longest_k
        if call.window_left >= 0 and call.window_right >= 0:
            keys = min(keys, call.window_left + call.window_right + solution.tile_queries)
        ragged = batch > 1 and any(t is not None for t in (call.seqused_k, call.cu_seqlens_k, call.leftpad_k))
        choose = partial(choose_splits, solution, tiles, keys, self.planner.device.units)
        splits, if_alike = choose(ragged=ragged), choose(ragged=False)
        return splits, if_alike if if_alike < splits and call.seqused_k is not None and call.leftpad_k is None else 0
