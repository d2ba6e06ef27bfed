"""Continuous batching. transformers has no public way to add an implementation, so this leans on private names."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash_ck.integrations._transformers import NAME, PAGED_NAME, paged, refusal


def _is_ours(config: Any = None, requested_attention_implementation: str | None = None, version: Any = None) -> bool:
    """It takes the arguments of `is_flash_attention_requested`."""
    name = requested_attention_implementation if config is None else config._attn_implementation
    return name in (NAME, PAGED_NAME) and version is None


def _counts_as_flash(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    """Such an implementation gets lengths and no mask, has CUDA graphs by default, and is not swapped for another."""
    return _is_ours(*args, **kwargs) or original(*args, **kwargs)


def _keeps_block_table(original: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    """The original turns the table off unless it can import flash_attn. For sliding layers the cache turns it off."""
    if not _is_ours(config):
        original(config, *args, **kwargs)


@torch.compiler.disable
def _leaves_update_to_attention(
    original: Callable[..., Any], cache: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any
) -> Any:
    """The original gathers every sequence's keys, which only a model that goes on to expand latents needs."""
    if not _is_ours(cache.config) or cache.layer_to_allocator[layer_idx].rows_per_token == 1:
        return original(cache, key_states, value_states, layer_idx, kwargs)
    kwargs["cache"], kwargs["to_store"] = cache, (layer_idx, key_states, value_states)
    return key_states, value_states


def _waits_for_its_buffers(original: Callable[..., None], processor: Any, *args: Any, **kwargs: Any) -> None:
    """transformers 5.17 clears them on one stream, and fills them on another. A busy GPU may do the clearing last."""
    original(processor, *args, **kwargs)
    if _is_ours(processor.config) and processor.model_device.type == "cuda":
        torch.cuda.current_stream(processor.model_device).synchronize()


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Each release has only some of these names."""
    if (original := getattr(owner, name, None)) is not None:

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)


@functools.cache
def install() -> None:
    from transformers.generation.continuous_batching import cache, continuous_api, initialization

    for module in (cache, continuous_api, initialization):
        _wrap(module, "is_flash_attention_requested", _counts_as_flash)
    for name in ("ensure_decode_fast_path_is_available", "ensure_block_table_is_available"):
        _wrap(initialization, name, _keeps_block_table)
    for name in ("__init__", "reset"):
        _wrap(continuous_api.ContinuousBatchProcessor, name, _waits_for_its_buffers)
    if "kwargs" in inspect.signature(cache.PagedAttentionCache.update).parameters:  # else attention always called it
        _wrap(cache.PagedAttentionCache, "update", _leaves_update_to_attention)


@torch.compiler.disable  # as transformers' own is: the layers' pages are overlapping views of one tensor
def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, batch: dict[str, Any], **options: Any) -> Tensor:
    """`batch` is the keywords that describe the step."""
    layer, stored_key, stored_value = batch.get("to_store") or (module.layer_idx, key, value)
    if stored_key is not key or stored_value is not value:
        raise refusal("continuous batching in a model that changes its keys or values after caching them")
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    return paged.attend(q, k, v, _step(batch["cache"], layer, batch), **options)[None]


def _step(cache: Any, layer: int, batch: dict[str, Any]) -> paged.Step:
    if hasattr(cache, "layer_to_allocator"):
        allocator = cache.layer_to_allocator[layer]
        group, spare_slot = allocator.index, allocator.write_trash_index
        window = getattr(allocator, "sliding_window", None)
        k_pages, v_pages = allocator._kv_page_views[layer]
        max_seqlen_q, max_seqlen_k = batch["max_length_q"], batch["max_length_k"]
    else:  # transformers 5.17
        (group, place), spare_slot = cache.layer_index_to_group_indices[layer], cache.write_trash_index
        window = None if cache.sliding_windows[layer] == 1 else cache.sliding_windows[layer]
        k_pages, v_pages = (x[place].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))
        max_seqlen_q, max_seqlen_k = batch["max_seqlen_q"], batch["max_seqlen_k"]
    cu_seqlens_k, tables = batch["cu_seq_lens_k"], batch["block_table"]
    if isinstance(cu_seqlens_k, dict):
        kind = "full_attention" if window is None else "sliding_attention"
        cu_seqlens_k, max_seqlen_k = cu_seqlens_k[kind], max_seqlen_k[kind]
    return paged.Step(
        k_pages, v_pages, spare_slot // k_pages.shape[1], window,
        batch["cu_seq_lens_q"], cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        None if tables is None else tables[group], batch["write_index"][group], batch["read_index"][group],
    )  # fmt: skip
