"""An attention backend for vLLM 0.35, which `flash_ck_vllm` names to it. Only `backend` and `adapters` import vLLM."""

from typing import Any


def __getattr__(name: str) -> Any:
    """`Backend` is the class for the model that is being built: vLLM has one class to a name, and MLA needs its own."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm.config import get_current_vllm_config_or_none

    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    if model is not None and model.use_mla:
        from flash_ck.integrations._vllm.mla import FlashCKMLABackend

        return FlashCKMLABackend
    from flash_ck.integrations._vllm.backend import FlashCKBackend

    return FlashCKBackend
