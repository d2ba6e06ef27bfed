"""`attn_implementation="ck"` for Hugging Face transformers, on a GPU or the CPU."""

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from flash_ck.integrations._transformers import NAME, PAGED_NAME, attention, batching, masks, models

__all__ = ["register"]


def register() -> None:
    """Makes `attn_implementation="ck"` known to transformers, and refused by models that would never call it."""
    AttentionInterface.register(NAME, attention.attention)
    AttentionInterface.register(PAGED_NAME, attention.attention)
    AttentionMaskInterface.register(NAME, masks.create_mask)
    PreTrainedModel.get_correct_attn_implementation = models.choose_implementation  # type: ignore[method-assign]
    batching.install()
