"""Tile tables of the CDNA pipeline, chosen with the model in benchmarks/: none has been timed on hardware.

Head dim 256 has no row. Its sums leave no registers for a second wave on a SIMD, or for more keys in a block.
"""

from dataclasses import replace
from functools import partial

from flash_ck.rtc.pipelines.tiling import Suits, Tables, Tiling, tier

# A compute unit runs one of these blocks at a time, so nothing hides its start and its end. Short sequences are left
# to the portable pipeline's smaller blocks.
_LONG = Suits(from_queries=256)
# A look at the block table for each row would be waited for in the phase that is meant to hide the copies.
_UNPAGED = replace(_LONG, pages=0)

_ping_pong = partial(
    Tiling,
    queries=256,
    waves=8,
    block_size=32,
    stages=3,
    occupancy=2,
    queries_in_registers=True,
    looks_ahead=True,
    may_spill_from=4,  # an fp32 bias; a 16-bit one fits beside dropout
    suits=_LONG,
)
# In 16 x 16 blocks a wave can own 48 keys, and dQ has a part for each of eight waves.
_backward = partial(Tiling, queries=32, may_spill_from=0, suits=_LONG)
_staged = partial(_backward, keys_in_registers=True, transposed_images=True)
_direct = partial(_backward, stages=2, asynchronous=True)

CDNA3 = Tables(
    forward=(
        tier(64, _ping_pong(keys=64, fp8=False, suits=_UNPAGED)),
        tier(128, _ping_pong(keys=32, suits=replace(_LONG, pages=16))),  # three stages of 64 keys would overflow LDS
        tier(256),
    ),
    backward=(
        # Half of each Philox draw is lost on 16 x 16 blocks, and at this head dim the vector work sets the pace.
        tier(64, _staged(keys=128, occupancy=2, suits=replace(_LONG, dropout=False))),
        tier(128, _staged(keys=192), _staged(keys=128, block_size=32)),  # more keys make fewer atomic additions to dq
        tier(256),
    ),
)

# Paged keys, and those that are widened or padded on their way, go through registers.
_cdna4_forward = (_ping_pong(keys=64, asynchronous=True, suits=_UNPAGED), _ping_pong(keys=64))
# Eight waves have 256 registers each, which leaves K in LDS.
_eight_waves = partial(_direct, keys=256, waves=8, occupancy=2, values_in_registers=True)

CDNA4 = Tables(
    forward=(tier(64, *_cdna4_forward), tier(128, *_cdna4_forward), tier(256)),
    backward=(
        tier(64, _eight_waves(queries=64, suits=replace(_LONG, dropout=False))),
        tier(
            128,
            _eight_waves(suits=replace(_LONG, plain=True)),
            _direct(keys=192, keys_in_registers=True),
            _direct(keys=128, keys_in_registers=True),
        ),
        tier(256),
    ),
)
