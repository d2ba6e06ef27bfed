"""Draws calls: first a family, which fixes what the kernels are compiled for, then cases, which vary all the rest."""

import itertools
import random
from typing import NamedTuple

from hypothesis import strategies as st

from tests.support.guards import Placement

PACKED = ("varlen", "paged_varlen", "unified")
PAGED = ("paged", "paged_varlen", "unified")
HEAD_DIMS = [(64, 64), (128, 128)] * 4 + [(256, 256), (192, 128), (96, 96), (32, 32)] * 2
HEAD_DIMS += [(8, 8), (72, 72), (104, 104), (160, 160), (192, 192), (224, 224), (40, 136), (128, 64), (248, 16)]
HEAD_DIMS += [(144, 96), (176, 128), (512, 512), (512, 512), (320, 256), (264, 392)]
LATENT_DIMS = [(576, 512)] * 4 + [(512, 512), (320, 256), (288, 256)]  # of a whole key, and of its values


class Family(NamedTuple):
    use: str = "train"  # or "cache" or "pages", which have no backward pass
    tiles: str = "tall"  # see `query_range`
    dtype: str = "bfloat16"
    dims: tuple[int, int] = (64, 64)
    group: int = 1  # query heads for each KV head
    splits: bool = False
    features: tuple[str, ...] = ()  # of softcap, alibi, sink, dropout, mods, chunks, deterministic and column_major
    bias: str | None = None  # its dtype
    mask: str | None = None
    aligned: bool = True  # the rows of the bias and the mask
    blocks: bool = False  # the masks hide and show whole blocks, and so tiles
    broadcast: bool = False  # the bias, whose gradient is then summed
    fp8: str = ""  # which of q, k and v
    rotary: tuple[int, bool] | None = None  # the pairs of channels that an append rotates, and whether they interleave
    latent: str = ""  # "view": v is k's leading columns; or "qv", and then `dims` are q's and v's
    indexed: bool = False
    tangents: tuple[str, ...] = ()  # the inputs that have one


class Case(NamedTuple):
    family: Family
    seed: int  # of the values
    layout: str
    shape: tuple[int, ...]  # batch, queries, keys, KV heads, head dim, value dim
    options: dict  # passed as they are
    used: dict  # seqused_q and seqused_k
    index_dtype: str
    where: dict  # the layout's own arguments
    pairwise: dict  # the shapes of the bias and the mask
    placements: dict
    through_lse: bool
    shared_kv: bool  # k and v are expanded over heads
    topk: int = 0


def family(name, fp8_products):
    """The same name gives the same family."""
    rng = random.Random(name)

    def chance(p):
        return rng.random() < p

    use = rng.choice(["train"] * 4 + ["cache", "pages", "pages"])
    fp8 = "" if use == "train" else rng.choice(["", "", "", "kv", "qkv" if fp8_products else "kv"])
    rate = rng.choice([0, 0.2, 0.2, 0.5])  # plain calls have tiles of their own
    features = [feature for feature in ("softcap", "alibi", "sink") if chance(rate)]
    features += ["mods"] * chance(rate / 2) + ["column_major"] * (use == "cache" and not fp8 and chance(0.3))
    if use == "train":
        features += ["dropout"] * chance(rate) + ["deterministic"] * chance(0.3)
    features += ["chunks"] * chance(rate / 2)
    latent = "" if use == "train" else rng.choice(["", "", "", "", "view", "qv"])
    dims = rng.choice(LATENT_DIMS if latent else HEAD_DIMS)
    if latent == "qv":
        dims = (max(dims[0] - dims[1], 16), dims[1])
    drawn = Family(
        use=use,
        tiles=rng.choice(["short", "tall", "tall", "long"] if use == "train" else ["decode", "short", "tall"]),
        dtype="bfloat16" if fp8 == "qkv" else rng.choice(["bfloat16", "float16"]),
        dims=tuple(-(-dim // 16) * 16 for dim in dims) if fp8 else dims,
        group=rng.choice([1, 1, 2, 3] if use == "train" else [1, 2, 4, 5, 8]),
        splits="dropout" not in features and chance(0.3 if use == "train" else 0.8),
        features=tuple(features),
        bias=rng.choice(["bfloat16", "float16", "float32"]) if chance(1.5 * rate) else None,
        mask=rng.choice(["bool", "bool", "int8", "uint8", "int32", "int64"]) if chance(rate) else None,
        aligned=chance(0.5),
        broadcast=chance(0.5),
        fp8=fp8,
        rotary=(rng.randint(1, dims[0] // 2), chance(0.5)) if use != "train" and chance(0.5) else None,
        blocks=chance(0.6),
        latent=latent,
        indexed=use != "train" and chance(0.2),
    )
    narrow = max(dims) <= 256
    if fp8 != "qkv" and (narrow or use != "train") and chance(0.2):
        drawn = drawn._replace(dtype="float32")
    if use == "train" and narrow and chance(0.2):
        carried = [name for name in ("k", "v", "bias", "learnable_sink") if chance(0.7)]
        drawn = drawn._replace(tangents=(*carried, *["q"] * ("k" not in carried or chance(0.7))))
    return drawn


def query_range(family):
    """Within each of these, calls get the same tiles. A tile's rows are (query, head) pairs, but for the longest."""
    group = 1 if "dropout" in family.features else family.group
    decode, short = 16 // group, 1 << (64 // group).bit_length() - 1
    ranges = {"decode": (1, decode), "short": (decode + 1, short), "tall": (short + 1, 256), "long": (257, 330)}
    return ranges[family.tiles]


def lengths(least, most):
    """Any length, evenly, and often one at a tile's edge."""
    edges = [n + step for n in (0, 16, 32, 64, 96, 128, 192, 256, 384) for step in (-1, 0, 1)]
    edges = [least, *(n for n in edges if least < n < most), most]
    return st.sampled_from(range(least, most + 1)) | st.sampled_from(edges)


# The kernels read the first kind in place. The second is copied, or read an element at a time.
WHOLE_CELLS = [Placement(*values) for values in itertools.product(range(6), (0, 16, 48), (0, 16))]
BROKEN_CELLS = [Placement(*values) for values in itertools.product(range(6), (0, 1, 4), (1, 2, 3), (1, 2))]
BROKEN_CELLS += [Placement(order, gap) for order in range(6) for gap in (1, 4)]
COLUMN_MAJOR = [Placement(*values, column_major=True) for values in itertools.product(range(6), (0, 1, 16), (0, 1))]
MISALIGNED = [placement for placement in BROKEN_CELLS if placement.offset]
ROWS = ("q", "k", "v", "out", "dout", "dq", "dk", "dv")
SMALL = ("alibi_slopes", "sink", "k_descale", "cu_seqlens_q", "seqused_k", "cache_seqlens", "block_table", "dlse")


def _placements(draw, family):
    awkward = draw(st.sets(st.sampled_from(ROWS), max_size=2))
    chosen = {name: draw(st.sampled_from(BROKEN_CELLS if name in awkward else WHOLE_CELLS)) for name in ROWS}
    if "column_major" in family.features:
        chosen["v"] = draw(st.sampled_from(COLUMN_MAJOR))
    chosen |= {"k_cache": chosen["k"], "v_cache": chosen["v"]}
    chosen |= dict.fromkeys(SMALL, draw(st.sampled_from(WHOLE_CELLS + BROKEN_CELLS)))
    for name, dtype in (("bias", family.bias), ("attn_mask", family.mask)):
        if dtype:
            chosen[name] = draw(st.sampled_from(WHOLE_CELLS if family.aligned else MISALIGNED))
    return {name: placement for name, placement in chosen.items() if placement != Placement()}


def _pairwise_shape(draw, family, layout, full, broadcast):
    batch, heads, queries, keys = (size if not broadcast or draw(st.booleans()) else 1 for size in full)
    if layout in PACKED:  # which has one axis for the batch and the queries
        batch = 1 if queries == 1 else full[0]
    return batch, heads, queries, full[3] if family.aligned else keys


def _options(draw, family, layout):
    side = st.sampled_from([-1, -1, None, 2**31 - 1]) | lengths(0, 200)
    options = {
        "causal": draw(st.booleans()),
        "window_size": draw(st.just((-1, -1)) | st.tuples(side, side)),
        "softmax_scale": draw(st.sampled_from([None, None, None, None, 0.03, 0.3, 0.0, -0.1])),
        "num_splits": draw(st.sampled_from([1, 0, 1, 2, 3, 5, 8])) if family.splits else 1,
    }
    if layout != "unified":
        named = st.sampled_from(["bottom_right", "top_left"])
        options["diagonal"] = draw(st.just("bottom_right") | named | st.sampled_from(range(-150, 300)))
    if "softcap" in family.features:
        options["softcap"] = draw(st.sampled_from([1.0, 5.0, 30.0]))
    if "dropout" in family.features:
        options["dropout_p"] = draw(st.sampled_from([0.1, 0.5, 0.9]))
    if "chunks" in family.features:
        options["attention_chunk"] = 100  # each size has its own kernel
    if "deterministic" in family.features:
        options["deterministic"] = True
    return options


def _where(draw, family, layout, keys, key_lengths, any_page):
    if layout in PAGED:
        odd = any_page and not (family.aligned and (family.bias or family.mask))
        where = {"page": draw(st.sampled_from([16, 8, 24, 48, 64, 128, 256] + [1, 3, 17, 100] * odd))}
    else:
        where = {}
    if layout in ("cached", "paged"):
        where["new"] = draw(st.just(0) | st.integers(0, min(key_lengths)))
        where["rotary"] = family.rotary
        if draw(st.booleans()):
            where["leftpad"] = [draw(lengths(0, keys - length)) for length in key_lengths]
    if layout == "cached":
        where["spare_entries"] = draw(st.integers(0, 2))
    return where


@st.composite
def cases(draw, family, any_page, most_scores):
    """`most_scores` bounds the work: batch x heads x queries x keys, at a head dim of 64."""
    unified = not (family.bias or family.mask or "mods" in family.features)
    choices = {"train": ["dense", "varlen"], "cache": ["cached", "cached", "varlen"], "pages": PAGED[: 2 + unified]}
    layout = draw(st.sampled_from(choices[family.use][: 1 if family.indexed else None]))

    queries = draw(lengths(*query_range(family)))
    room = most_scores * 256 // (sum(family.dims) + 128) // (max(queries, 64) * family.group)
    keys = draw(lengths(1, min(max(room, 140), 300 if queries > 16 else 700)))
    if family.aligned and (family.bias or family.mask):
        keys = -(-keys // 8) * 8
    batch = draw(st.sampled_from(range(1, min(max(room // max(keys, 64), 2), 5) + 1)))
    kv_heads = draw(st.sampled_from(range(1, min(max(room // (max(keys, 64) * batch), 1), 3) + 1)))
    short_by = st.just(0) if "column_major" in family.features else st.sampled_from([0] * 20 + [1, 3, 4, 7])
    dims = [dim - draw(short_by) for dim in family.dims]
    if family.latent == "view":
        dims[1] = min(dims)

    used = {}
    for name, most in (("seqused_q", queries), ("seqused_k", keys)):
        if layout in PACKED or (name == "seqused_k" and layout != "dense") or draw(st.sampled_from([0, 0, 1])):
            used[name] = [most - draw(st.just(0) | lengths(0, most)) for _ in range(batch)]

    full, pairwise = (batch, kv_heads * family.group, queries, keys), {}
    for name, dtype, broadcast in (("bias", family.bias, family.broadcast), ("attn_mask", family.mask, True)):
        if dtype:
            pairwise[name] = _pairwise_shape(draw, family, layout, full, broadcast)

    return Case(
        family=family,
        seed=draw(st.integers(0, 2**32)),
        layout=layout,
        shape=(batch, queries, keys, kv_heads, *dims),
        options=_options(draw, family, layout),
        used=used,
        index_dtype=draw(st.sampled_from(["int32", "int32", "int64"])),
        where=_where(draw, family, layout, keys, used.get("seqused_k"), any_page),
        pairwise=pairwise,
        placements=_placements(draw, family),
        through_lse=family.use == "train" and draw(st.booleans()),
        shared_kv=layout == "dense" and draw(st.sampled_from([False] * 5 + [True])),
        topk=draw(lengths(1, 300)) if family.indexed else 0,
    )
