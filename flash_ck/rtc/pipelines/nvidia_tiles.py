"""Tile tables for NVIDIA. They were timed on an H100 or an H200; other cards take the same rows where they fit."""

from functools import partial
from typing import Any

from flash_ck.rtc.pipelines.tiling import DECODE, LIGHT, PLAIN, SHORT, Suits, Tables, Tiling, tier

_streamed = partial(Tiling, stages=2, asynchronous=True)
_held = partial(_streamed, queries_in_registers=True)
# A block of one wave needs no barrier between waves, and four of them keep an SM's share of the memory busy.
_decode = partial(_held, queries=16, waves=1, stages=3, suits=DECODE)
# Widening keeps these waves busy. Their occupancy is a multiple of an SM's four schedulers: with a third wave on some
# of them and not on others, a round of blocks took a fifth longer. Small steps keep the loads in flight few; a tier's
# second such row stays for those who name it.
_decode_fp8 = partial(_decode, stages=2, widens_late=True)
# Values that go through registers have one tile in flight, so more stages would only cost blocks.
_decode_reworked = partial(Tiling, queries=16, waves=1, queries_in_registers=True, suits=Suits(rows=16, reworked=True))


def _short(keys: int, *, up_to: int = 0, plain: bool = False, head_dim: int = 128, **more: Any) -> Tiling:
    """Short sequences are bound by memory, so their blocks are small enough for many to be resident."""
    return Tiling(keys=keys, suits=Suits(keys=up_to or keys, plain=plain, head_dim=head_dim), **more)


_short_forward = partial(_short, stages=2, asynchronous=True, fp8=False)
_wide = partial(_streamed, keys=16, waves_per_query=2, fp8=False)
_whole = partial(_short, whole=True, asynchronous=True)


def _shared_out(sharers: int, *, queries: int, waves: int = 8, **more: Any) -> Tiling:
    return _streamed(
        queries=queries, waves=waves, waves_per_key=sharers, query_slices=min(sharers, queries // 16), **more
    )


AMPERE = Tables(
    forward=(
        tier(
            64,
            _decode_fp8(keys=32, stages=3, occupancy=8),
            _decode_fp8(keys=64, occupancy=12),
            _decode_reworked(keys=32),
            _decode(keys=64),
            _held(queries=64, keys=64, suits=SHORT),
            _held(queries=128, keys=64, occupancy=2, suits=PLAIN),
            _held(queries=64, keys=64, occupancy=2),
            _short_forward(16, queries=16, waves=1, occupancy=24),
            _short_forward(16, up_to=128, plain=True, queries=32, waves=2, stages=3, occupancy=12),
            _short_forward(32, up_to=128, head_dim=32, queries=64, occupancy=7),
            _short_forward(32, up_to=128, queries=64, occupancy=5),
        ),
        tier(
            128,
            _decode_fp8(keys=16, stages=3, occupancy=8),
            _decode_fp8(keys=32, occupancy=8),
            _decode_reworked(keys=32),
            _decode(keys=32),
            _held(queries=64, keys=64, suits=SHORT),
            _streamed(queries=128, keys=32, occupancy=2, suits=PLAIN),  # 64 keys spill, and are no faster
            _held(queries=64, keys=64, occupancy=2),
            _short_forward(16, queries=16, waves=1, occupancy=12),
            _short_forward(16, up_to=128, queries=32, waves=2, stages=3, occupancy=8),
        ),
        tier(
            256,
            _decode_fp8(keys=16, occupancy=8),
            _decode_reworked(keys=16, queries_in_registers=False, fp8=False),
            _decode(keys=16, queries_in_registers=False),
            _streamed(queries=64, keys=32, column_major_kib=104, suits=SHORT),
            _streamed(queries=128, keys=64, waves=8, shared_kib=192, suits=PLAIN),
            _streamed(queries=64, keys=32, occupancy=2, column_major_kib=104),
            Tiling(queries=64, keys=32, suits=Suits(reworked=True)),
        ),
        tier(
            576,
            _wide(queries=16, waves_per_query=4, stages=1, asynchronous=False, suits=Suits(rows=16, reworked=True)),
            _wide(queries=16, waves=2, suits=DECODE),
            _wide(queries=64, keys=32, waves=8, shared_values=True, shared_kib=144, suits=PLAIN),
            _wide(queries=64, waves=8, shared_kib=140),
            _wide(queries=32, stages=1, asynchronous=False),
            _wide(queries=32, keys=32, waves=8, waves_per_query=4, stages=1, asynchronous=False, fp8=True),
            value_dim=512,
        ),
    ),
    backward=(
        # 32 keys a wave halve its reads of q and dout.
        tier(
            64,
            _streamed(queries=32, keys=128, occupancy=2, suits=PLAIN),
            _streamed(queries=64, keys=64, occupancy=2),
            _whole(16, queries=16, waves=1, occupancy=8),
            _whole(32, queries=32, waves=2, occupancy=6),
            _whole(64, queries=32, stages=2, occupancy=4, head_dim=32),
            _whole(64, queries=32, stages=2, occupancy=3),
            _whole(96, queries=32, waves=6, stages=2, occupancy=2),
            _whole(128, queries=32, stages=2, occupancy=2),
            _whole(256, queries=32, waves=8, stages=2, shared_kib=101),
        ),
        tier(
            128,
            _streamed(queries=64, keys=128, waves=8, shared_kib=146, suits=PLAIN),
            _streamed(queries=32, keys=128, waves=8, shared_kib=107),
            _streamed(queries=64, keys=64, stages=1),
            _whole(16, queries=16, waves=1, occupancy=8),
            _whole(32, queries=32, waves=2, occupancy=4),
            _whole(64, queries=32, stages=2, occupancy=2),
            _whole(128, queries=32, waves=8, stages=2, shared_kib=107),
        ),
        tier(
            256,
            _shared_out(4, queries=64, keys=64, spreads_dq=True, shared_kib=210, suits=PLAIN),
            _shared_out(2, queries=64, keys=64, shared_kib=210, suits=PLAIN),
            _shared_out(2, queries=32, keys=64, shared_kib=139),
            _shared_out(2, queries=32, keys=32, waves=4, stages=1),
        ),
        tier(
            512,
            _shared_out(8, queries=64, keys=32, stages=1, shared_kib=202),
            _shared_out(4, queries=32, keys=32, stages=1, shared_kib=134),
            _shared_out(4, queries=16, keys=16, waves=4, stages=1),
        ),
    ),
)

_hopper = partial(Tiling, stages=2, packs_bands=True)
_ping_pong = partial(_hopper, ping_pong=True)
_staged = partial(_ping_pong, stages_output=True)
# Few queries are bound by memory, which TMA reads a few percent faster than any loop of loads.
_few = partial(_hopper, queries=64, stages=4, fp8=False, suits=SHORT)
_two_groups = partial(_hopper, queries=64, keys=64, waves_per_query=2, fp8=False)
_LONG = Suits(plain=True, from_queries=4096, from_keys=4096)
_NARROW_BAND = Suits(plain=True, window_per_head=32)  # small steps waste less on its edges
_BIASED = Suits(plain=True, blocked_bias=True)
_BRIEF = Suits(plain=True, to_keys=512)  # a call of one round ends sooner on small steps
_CAPTION = Suits(keys=80, from_queries=256, plain=True)  # CLIP's 77 keys, under many queries
_LATENT_DECODE = Suits(rows=512)  # up to four tokens of 128 heads
# It is 12% faster at head dim 64 and 4% at 128, but no faster with a bias in its own layout. Under a causal mask, the
# warpgroups of head dim 64 have unequal work, and do better without ping-pong.
_optimistic = partial(_staged, optimistic=True, query_stages=2, suits=PLAIN)
_optimistic_64 = partial(_optimistic, keys=64, stages=6)

# More warpgroups hide more of one another's softmax, so each forward tile is as tall as the registers allow. A bias or
# a mask is read through the L1, which gets what shared memory leaves: the rows for those have few stages.
HOPPER = Tables(
    forward=(
        tier(
            64,
            _few(keys=128, stages=3),
            _optimistic_64(queries=256, keys=32, suits=_NARROW_BAND),
            _optimistic_64(queries=256, suits=Suits(plain=True, causal=False)),
            _optimistic_64(queries=256, ping_pong=False),
            _optimistic_64(queries=192, ping_pong=False),
            _optimistic_64(queries=256, stages=4, ping_pong=False, suits=_BIASED),
            _staged(queries=256, keys=64, stages=4, suits=PLAIN),
            _staged(queries=192, keys=64, stages=4, suits=LIGHT),
            _staged(queries=128, keys=128, stages=3, suits=PLAIN),
            _staged(queries=128, keys=64, stages=4),
            _optimistic(queries=192, keys=80, stages=4, suits=_CAPTION),
        ),
        tier(
            128,
            _few(keys=64, queries_in_registers=True),
            _optimistic(queries=192, keys=80, stages=3, suits=_LONG),
            _optimistic(queries=192, keys=64, stages=4),
            _optimistic(queries=192, keys=64, stages=3, suits=_BIASED),
            _staged(queries=192, keys=80, stages=3, suits=_LONG),
            _staged(queries=192, keys=64, stages=4, suits=PLAIN),
            _staged(queries=192, keys=64, suits=LIGHT),
            _staged(queries=128, keys=64, stages=4, packs_bands=False, ping_pong=False, suits=_BRIEF),
            _staged(queries=128, keys=128, suits=PLAIN),
            _staged(queries=128, keys=64),
            _hopper(queries=192, keys=96, stages=3, fp8=True),  # it spills, and stays for those who name it
        ),
        tier(192, _hopper(queries=128, keys=128, suits=PLAIN), _hopper(queries=128, keys=64), value_dim=128),
        tier(192, _hopper(queries=128, keys=96, suits=PLAIN), _hopper(queries=128, keys=64)),
        tier(
            256, _few(keys=64, stages=3), _ping_pong(queries=128, keys=64, suits=LIGHT), _hopper(queries=128, keys=32)
        ),
        tier(
            576,
            _two_groups(shared_values=True, suits=_LATENT_DECODE),
            _two_groups(shared_values=True),
            _two_groups(stages=1, suits=SHORT),
            _two_groups(stages=1),
            value_dim=512,
        ),
    ),
    backward=(
        tier(64, _hopper(queries=128, keys=128, suits=PLAIN), _hopper(queries=64, keys=128, stages=3)),
        tier(128, _hopper(queries=64, keys=128, stages=3, suits=PLAIN), _hopper(queries=64, keys=128)),
        tier(192, _hopper(queries=64, keys=128), value_dim=128),
        tier(256, _hopper(queries=64, keys=64)),
    ),
)
