"""Tile tables for the JVP. They are chosen from the compiled code, and not by timing one against another.

Everything comes in pairs here, so a row needs the registers and shared memory of a forward pass at twice its head dim.
"""

from functools import partial

from flash_ck.rtc.pipelines.tiling import PLAIN, JvpTables, Tiling, tier

_held = partial(Tiling, queries_in_registers=True)
_direct = partial(Tiling, asynchronous=True)
_one_buffer = partial(Tiling, keys=16, one_buffer=True)
_ping_pong = partial(Tiling, queries=128, stages=2, ping_pong=True)

# The sums, the scores and their tangents take 192 registers in each tier's first row.
HOPPER = JvpTables(
    halves=(
        tier(64, _ping_pong(keys=128, suits=PLAIN), _ping_pong(keys=64)),
        tier(128, _ping_pong(keys=64, suits=PLAIN), _ping_pong(keys=32)),
    ),
    fp32=(),
)

NVIDIA = JvpTables(
    halves=(
        tier(64, _direct(queries=64, keys=32, queries_in_registers=True, occupancy=2)),
        tier(128, _direct(queries=64, keys=32, occupancy=2)),
        tier(256, _direct(queries=32, keys=32, waves_per_query=2)),
    ),
    fp32=(
        tier(64, _direct(queries=64, keys=32, occupancy=2)),
        tier(128, _direct(queries=64, keys=16, occupancy=2)),
        tier(256, _one_buffer(queries=32, waves=8, waves_per_query=4)),
    ),
)

CDNA = JvpTables(
    halves=(
        tier(64, _held(queries=128, keys=32, block_size=32, occupancy=2, suits=PLAIN), _held(queries=64, keys=32)),
        tier(128, _held(queries=64, keys=32, occupancy=2, suits=PLAIN), _held(queries=64, keys=32)),
        tier(256, _one_buffer(queries=64, keys=32)),
    ),
    fp32=(
        tier(64, _held(queries=64, keys=16, occupancy=2)),
        tier(128, _held(queries=64, keys=16)),
        tier(256, _one_buffer(queries=64)),
    ),
)

RDNA = JvpTables(
    halves=(
        tier(64, Tiling(queries=64, keys=16)),
        tier(128, Tiling(queries=32, keys=16, waves_per_query=2)),
        tier(256, _one_buffer(queries=32, waves=8, waves_per_query=4)),
    ),
    fp32=(
        tier(64, Tiling(queries=32, keys=16, waves_per_query=2)),
        tier(128, _one_buffer(queries=32, waves=8, waves_per_query=4)),
        tier(256, _one_buffer(queries=16, waves=8, waves_per_query=8)),
    ),
)
