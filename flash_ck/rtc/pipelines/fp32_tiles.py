"""The portable pipeline's tile tables for fp32. NVIDIA's first rows up to head dim 128 were timed on an H100.

A row needs about the shared memory of a 16-bit one at twice its head dim.
"""

from functools import partial

from flash_ck.rtc.pipelines.tiling import DECODE, PLAIN, SHORT, Suits, Tables, Tiling, tier

_streamed = partial(Tiling, stages=2, asynchronous=True)
_one_buffer = partial(Tiling, keys=16, on_demand=True, one_buffer=True)

# Each operand is split where it is read, so waves that take 32 rows split the keys and values half as often. Queries
# stay in shared memory: in registers, the compiler would keep both of their terms.
NVIDIA = Tables(
    forward=(
        tier(
            64,
            _streamed(queries=16, keys=32, waves=1, suits=DECODE),
            _streamed(queries=64, keys=32, occupancy=2, suits=SHORT),
            _streamed(queries=128, keys=64, occupancy=2, suits=PLAIN),
            _streamed(queries=64, keys=32, occupancy=2),
        ),
        tier(
            128,
            _streamed(queries=16, keys=16, waves=1, suits=DECODE),
            _streamed(queries=256, keys=32, waves=8, shared_kib=192, suits=Suits(plain=True, from_queries=1024)),
            _streamed(queries=64, keys=32, occupancy=2),
        ),
        tier(
            256,
            _streamed(queries=16, keys=16, waves_per_query=4, suits=DECODE),
            _streamed(queries=128, keys=16, waves=8, shared_kib=192, suits=PLAIN),
            Tiling(queries=64, keys=16, on_demand=True),
        ),
        tier(
            576,
            _one_buffer(queries=16, waves_per_query=4, suits=DECODE),
            _one_buffer(queries=64, waves=8, waves_per_query=2),
            value_dim=512,
        ),
    ),
    backward=(
        tier(
            64,
            _streamed(queries=64, keys=128, waves=8, shared_kib=162, suits=PLAIN),  # 32 keys a wave spill
            _streamed(queries=32, keys=64, occupancy=2),
        ),
        tier(
            128,
            _streamed(queries=32, keys=128, waves=8, shared_kib=209),
            _streamed(queries=16, keys=64, stages=1),
        ),
        tier(
            256,
            _streamed(queries=16, keys=64, waves=8, waves_per_key=2, shared_kib=198),
            _streamed(queries=16, keys=16, waves=2, waves_per_key=2, stages=1),
        ),
    ),
)

# The fp32 MFMA is slow enough to hide the reads of a small block.
_held = partial(Tiling, queries_in_registers=True)
_backward = partial(Tiling, queries=16, values_in_registers=True)

CDNA = Tables(
    forward=(
        tier(64, _held(queries=16, keys=32, waves=1, suits=DECODE), _held(queries=64, keys=32, occupancy=2)),
        tier(128, _held(queries=16, keys=16, waves=1, suits=DECODE), _held(queries=64, keys=16, occupancy=2)),
        tier(256, _held(queries=16, keys=16, waves_per_query=4, suits=DECODE), _held(queries=64, keys=16)),
        tier(576, _one_buffer(queries=16, waves_per_query=4, suits=DECODE), _one_buffer(queries=64), value_dim=512),
    ),
    backward=(
        tier(64, _backward(keys=64, occupancy=2)),
        tier(128, _backward(keys=64)),
        tier(256, _backward(keys=16, waves_per_key=4)),  # K, q and dout take a quarter of the LDS each
    ),
)

# An operand's three terms take 12 or 24 of a wave's 256 registers, so none stays there that could be in LDS.
RDNA = Tables(
    forward=(
        tier(64, Tiling(queries=64, keys=32)),
        tier(128, Tiling(queries=64, keys=16, on_demand=True)),
        tier(256, _one_buffer(queries=32, waves_per_query=2)),
        tier(576, _one_buffer(queries=16, waves=8, waves_per_query=8), value_dim=512),
    ),
    backward=(
        tier(64, Tiling(queries=16, keys=64, on_demand=True)),
        tier(128, Tiling(queries=16, keys=32, waves_per_key=2, on_demand=True)),
        tier(256, _backward(keys=16, waves=8, waves_per_key=8, on_demand=True)),
    ),
)
