"""Each function here takes a padded batch, makes one kind of call with it, and gives (out, lse) back padded."""

import math

import torch
import torch.nn.functional as F

import flash_ck

SLACK = 3  # dead tokens after the last sequence of a varlen call


def dense(q, k, v, **options):
    return flash_ck.flash_attn_func(q, k, v, return_lse=True, **options)


def cached(q, k, v, seqused_k=None, **options):
    return flash_ck.flash_attn_with_kvcache(q, k, v, cache_seqlens=seqused_k, return_softmax_lse=True, **options)


def aliased(layout):
    """The same kind of call, with v as a view of k's leading columns. The v that it is given must equal those."""
    return lambda q, k, v, **options: layout(q, k, k[..., : v.shape[-1]], **options)


def is_view(k, v):
    """Whether v is k's leading columns."""
    return (
        v._base is not None and (v.data_ptr(), v.stride()) == (k.data_ptr(), k.stride()) and v.shape[-1] <= k.shape[-1]
    )


def _alike(k, v, rearrange):
    """Rearranges both, and keeps v a view of k if it is one."""
    new_k = rearrange(k)
    return new_k, new_k[..., : v.shape[-1]] if is_view(k, v) else rearrange(v)


def cumulative(lengths):
    return F.pad(lengths.cumsum(0), (1, 0)).to(lengths.dtype)


def live_tokens(x, lengths):
    return torch.arange(x.shape[1], device=x.device) < lengths[:, None]


def pack(x, lengths, slack=math.nan):
    """The live tokens of (b, s, ...) end to end, then some dead ones, whose gradient must be zero."""
    if x.dtype.itemsize == 1 and x.is_floating_point():
        return pack(x.float(), lengths).to(x.dtype)
    packed = torch.cat([x[live_tokens(x, lengths)], x.new_full((SLACK, *x.shape[2:]), slack)])
    if packed.requires_grad:
        packed.register_hook(_assert_no_slack)
    return packed


def _assert_no_slack(x):
    assert not x[-SLACK:].any()


def unpack(out, lse, q, lengths):
    _assert_no_slack(out)
    assert (lse[:, -SLACK:] == -math.inf).all()
    live = (live_tokens(q, lengths),)
    out = out.new_zeros(*q.shape[:2], *out.shape[1:]).index_put(live, out[:-SLACK])
    return out, lse.new_full(q.shape[:3], -math.inf).index_put(live, lse.T[:-SLACK]).transpose(1, 2)


def _pack_options(options, lengths):
    """A 4-d bias or mask either has a row for every query of every sequence, or one row for all."""
    for name, slack in (("qv", math.nan), ("indices", 0)):
        if options.get(name) is not None:
            options[name] = pack(options[name], lengths, slack)
    for name in ("bias", "attn_mask"):
        if (x := options.get(name)) is not None:
            options[name] = x[0] if x.shape[2] == 1 else pack(x.transpose(1, 2), lengths, 0).transpose(0, 1)
    return options


def varlen(q, k, v, seqused_q, seqused_k, max_seqlens=None, **options):
    lengths = (cumulative(seqused_q), cumulative(seqused_k), *(max_seqlens or (q.shape[1], k.shape[1])))
    tensors = (pack(q, seqused_q), *_alike(k, v, lambda x: pack(x, seqused_k)))
    results = flash_ck.flash_attn_varlen_func(*tensors, *lengths, return_lse=True, **_pack_options(options, seqused_q))
    return unpack(*results, q, seqused_q)


def paginate(k, v, lengths, page, unused=(-1, 2**30), leftpad=None):
    """Shuffled pools with NaN in every dead slot, and a table whose entries for no live key hold garbage.

    `leftpad` puts so many dead slots before each sequence's keys, within k's capacity.
    """
    batch, width = len(k), -(-k.shape[1] // page)
    pads = torch.zeros_like(lengths) if leftpad is None else leftpad
    table = torch.randperm(batch * width + 2, device=k.device)[: batch * width].view(batch, width)
    entry, token = live_tokens(k, lengths).nonzero(as_tuple=True)
    slot = token + pads[entry]

    def pool_of(x):
        pool = torch.full((batch * width + 2, page, *x.shape[2:]), math.nan, device=x.device)
        pool[table[entry, slot // page], slot % page] = x.float()[entry, token]
        return pool.to(x.dtype)

    if unused:
        table = F.pad(table, (0, len(unused)))
        columns = torch.arange(table.shape[1], device=k.device)
        live = torch.zeros_like(table, dtype=torch.bool)
        live[entry, slot // page] = True
        table = table.where(live, table.new_tensor(unused)[columns % len(unused)])
    return *_alike(k, v, pool_of), table.to(lengths.dtype)


def paged(q, k, v, seqused_k, page=16, unused=(-1, 2**30), leftpad=None, **options):
    k, v, table = paginate(k, v, seqused_k, page, unused, leftpad)
    ends = seqused_k if leftpad is None else seqused_k + leftpad
    return cached(q, k, v, ends, block_table=table, cache_leftpad=leftpad, **options)


def ragged(q, k, v, seqused_q, seqused_k, page=None, **options):
    """The cache call, with packed queries."""
    if page:
        k, v, options["block_table"] = paginate(k, v, seqused_k, page, unused=())
    options |= {"cu_seqlens_q": cumulative(seqused_q), "max_seqlen_q": q.shape[1]}
    return unpack(*cached(pack(q, seqused_q), k, v, seqused_k, **_pack_options(options, seqused_q)), q, seqused_q)


def paged_varlen(q, k, v, seqused_q, seqused_k, page=16, **options):
    lengths = (cumulative(seqused_q), cumulative(seqused_k), q.shape[1], k.shape[1])
    k, v, table = paginate(k, v, seqused_k, page)
    options = {"block_table": table, "return_lse": True, **_pack_options(options, seqused_q)}
    return unpack(*flash_ck.flash_attn_varlen_func(pack(q, seqused_q), k, v, *lengths, **options), q, seqused_q)


def unified(q, k, v, seqused_q, seqused_k, page=16, causal=False, window_size=(-1, -1), **options):
    """`unified_attention` on halves of one head-major buffer, as vLLM calls it. It has no LSE: that is varlen's."""
    _, lse = paged_varlen(q, k, v, seqused_q, seqused_k, page, causal=causal, window_size=window_size, **options)
    max_seqlen_k, head_dim = k.shape[1], k.shape[-1]
    k, v, table = paginate(k, v, seqused_k, page)
    if v.data_ptr() != k.data_ptr():
        buffer = torch.cat([k.float(), v.float()], -1).transpose(1, 2).contiguous().to(k.dtype).transpose(1, 2)
        k, v = buffer[..., :head_dim], buffer[..., head_dim:]

    tokens = pack(q, seqused_q)
    out = q.new_empty(*tokens.shape[:2], v.shape[-1], dtype=torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype)
    lengths = (cumulative(seqused_q), q.shape[1], seqused_k, max_seqlen_k)
    scale, sinks = options.pop("softmax_scale", None), options.pop("learnable_sink", None)
    arguments = (tokens, k, v, out, *lengths, scale, causal, window_size, table)
    assert flash_ck.unified_attention(*arguments, sinks=sinks, **_pack_options(options, seqused_q)) is out
    return unpack(out, torch.full(out.shape[:2], -math.inf, device=q.device).T, q, seqused_q)[0], lse
