"""Tile tables for AMD, chosen from the compiled code and the simulator: none has been timed on hardware.

In each tier the first row that is not for a special case holds every feature at once without scratch. The rows after it
are there for `tune`.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from flash_ck.rtc.pipelines.tiling import DECODE, LIGHT, PLAIN, SHORT, Suits, Tables, Tier, Tiling, tier

_forward = partial(Tiling, queries_in_registers=True)
# A block of one wave waits at no barrier. One fp8 product is deeper than its tile has keys.
_decode = partial(_forward, queries=16, keys=32, waves=1, looks_ahead=True, fp8=False, suits=DECODE)

# A 32 x 32 block reads half as much LDS for each FLOP as a 16 x 16 one. At two waves a SIMD, one's softmax runs under
# the other's products, and the sums stay in the registers that the softmax can reach without v_accvgpr moves.
_mfma = partial(_forward, block_size=32, occupancy=2)
_short = partial(_mfma, queries=64, waves=2, occupancy=1, suits=SHORT)
_direct = partial(_mfma, stages=2, asynchronous=True)
# Each wave owns 32 keys, or 16 in 16 x 16 blocks. Their K and V stay in its registers, since LDS has no room for them.
_mfma_backward = partial(Tiling, queries=32, keys=128, block_size=32, keys_in_registers=True, transposed_images=True)

# Short sequences are bound by memory, so their blocks are small enough for many to be resident.
_short_forward = _forward(queries=32, keys=32, waves=2, occupancy=2, fp8=False, suits=Suits(keys=128))


def _whole(*keys: int, queries: int = 32, **more: Any) -> tuple[Tiling, ...]:
    return tuple(Tiling(queries=queries, keys=n, waves=n // 16, whole=True, suits=Suits(keys=n), **more) for n in keys)


def _mfma_wide(keys: int) -> Tier:
    """The sums and the queries of 16 rows take 200 registers."""
    wide = partial(_forward, queries=64, keys=keys, fp8=False)
    return tier(
        576,
        wide(queries=16, keys=32, waves_per_query=4, shared_values=True, suits=DECODE),
        wide(queries=16, waves_per_query=4, suits=DECODE),
        wide(keys=32, shared_values=True, suits=PLAIN),
        wide(suits=PLAIN),
        wide(queries=32, waves_per_query=2),
        wide(queries=32, keys=32, block_size=32, waves_per_query=4, fp8=True),
        value_dim=512,
    )


# A compute unit's blocks share 64 KiB of LDS, so a second stage, which saves a barrier, often costs a block.
CDNA3 = Tables(
    forward=(
        tier(
            64,
            _decode(occupancy=2),
            _short(keys=64),
            _mfma(queries=128, keys=64, occupancy=3, suits=PLAIN),  # softmax is half the work: three waves to hide it
            _mfma(queries=128, keys=32, stages=2),
            _mfma(queries=256, keys=64, waves=8, stages=2),
            _direct(queries=256, keys=64, waves=8),
            _short_forward,
        ),
        tier(
            128,
            _decode(occupancy=2),
            _short(keys=32),
            _mfma(queries=256, keys=64, waves=8, suits=PLAIN),  # eight waves share each tile's transposition
            _mfma(queries=128, keys=32),
            _mfma(queries=256, keys=32, waves=8, stages=2),
            _direct(queries=256, keys=32, waves=8),
            _short_forward,
        ),
        # The sums and the queries alone take 192 registers, so a SIMD has one wave.
        tier(256, _decode(), _mfma(queries=128, keys=32, occupancy=1)),
        _mfma_wide(keys=16),
    ),
    backward=(
        tier(
            64,
            _mfma_backward(occupancy=2, suits=PLAIN),
            _mfma_backward(),
            _mfma_backward(queries=64),
            *_whole(32, 64, transposed_images=True),
            *_whole(128, keys_in_registers=True, transposed_images=True),
        ),
        # 64 keys double the atomic additions to dq, so they are only for what would spill.
        tier(
            128,
            _mfma_backward(suits=LIGHT),
            _mfma_backward(keys=64, block_size=16),
            *_whole(32, transposed_images=True),
            *_whole(64, keys_in_registers=True, transposed_images=True),
        ),
        tier(256, _mfma_backward(keys=64, block_size=16, transposed_images=False)),  # two images would overflow LDS
        tier(512, _mfma_backward(queries=16, keys=32, block_size=16, waves_per_key=2, transposed_images=False)),
    ),
)


def _without_direct_loads(tiers: tuple[Tier, ...]) -> tuple[Tier, ...]:
    return tuple(replace(t, tilings=tuple(row for row in t.tilings if not row.asynchronous)) for t in tiers)


CDNA2 = replace(CDNA3, forward=_without_direct_loads(CDNA3.forward))

# LDS is 160 KiB and can be read transposed, so K and V both go straight into it and no tile needs two images.
_cdna4_backward = partial(_mfma_backward, transposed_images=False, stages=2, asynchronous=True)

CDNA4 = Tables(
    forward=(
        tier(
            64,
            _decode(occupancy=2),
            _short(keys=64),
            _direct(queries=256, keys=64, waves=8, suits=PLAIN),
            _direct(queries=128, keys=32),
            _mfma(queries=128, keys=64, stages=2),
            _short_forward,
        ),
        tier(
            128,
            _decode(occupancy=2),
            _short(keys=32),
            _direct(queries=256, keys=64, waves=8, suits=PLAIN),  # the tile of aiter's and HipKittens' kernels
            _direct(queries=128, keys=32),
            _mfma(queries=256, keys=64, waves=8, stages=2),
            _short_forward,
        ),
        tier(256, _decode(), _direct(queries=128, keys=32, occupancy=1)),
        _mfma_wide(keys=32),
    ),
    backward=(
        tier(
            64,
            _cdna4_backward(occupancy=2, suits=PLAIN),
            _cdna4_backward(),
            _cdna4_backward(queries=64),
            *_whole(32, 64, 128),
        ),
        tier(128, _cdna4_backward(keys_in_registers=False), *_whole(32, 64, 128)),
        tier(256, _cdna4_backward(keys=64, block_size=16, keys_in_registers=False)),
        tier(512, _cdna4_backward(keys=32, block_size=16, waves_per_key=2, keys_in_registers=False, stages=1)),
    ),
)

# A wave has 256 registers, of which the sums of 16 rows take half a head dim. Past 64, two waves share dk and dv.
_wmma_backward = (
    tier(
        64,
        Tiling(queries=32, keys=64, transposed_images=True, suits=PLAIN),
        Tiling(queries=16, keys=64, transposed_images=True),
        *_whole(16, 64, 128, queries=16, transposed_images=True),
    ),
    tier(128, Tiling(queries=16, keys=64, waves=8, waves_per_key=2, transposed_images=True)),
    tier(256, Tiling(queries=16, keys=32, waves_per_key=2, on_demand=True)),  # K and V take half of the LDS
    # LDS has no room for V beside K, q and dout.
    tier(512, Tiling(queries=16, keys=16, waves_per_key=4, values_in_registers=True, on_demand=True)),
)
_wmma_64 = tier(
    64,
    _decode(keys=16),
    _forward(queries=128, keys=64, waves=8, suits=PLAIN),  # eight waves share each tile's transposition
    _forward(queries=64, keys=32),
    _forward(queries=128, keys=32, waves=8, stages=2),
    _short_forward,
)
# The sums take half of the registers, and the queries half of the LDS.
_wmma_256 = tier(256, Tiling(queries=64, keys=16, suits=PLAIN), Tiling(queries=64, keys=16, on_demand=True))
_wmma_wide = tier(576, Tiling(queries=16, keys=16, waves_per_query=4, on_demand=True), value_dim=512)

# Both halves of a wave hold each operand, so queries take as many registers as the sums, and features send them to LDS.
RDNA3 = Tables(
    forward=(
        _wmma_64,
        tier(
            128,
            _decode(keys=16, queries_in_registers=False),
            _forward(queries=128, keys=32, waves=8, suits=PLAIN),
            Tiling(queries=64, keys=32),
            Tiling(queries=128, keys=32, waves=8),
        ),
        _wmma_256,
        _wmma_wide,
    ),
    backward=_wmma_backward,
)

RDNA4 = Tables(
    forward=(
        _wmma_64,
        tier(
            128,
            _decode(keys=16),
            _forward(queries=128, keys=64, waves=8, suits=PLAIN),
            _forward(queries=128, keys=32, waves=8),
            _forward(queries=64, keys=32, stages=2),
        ),
        _wmma_256,
        _wmma_wide,
    ),
    backward=_wmma_backward,
)
