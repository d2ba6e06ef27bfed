"""The entry point that vLLM calls in each of its processes. It only names flash_ck's attention backend.

It lies outside the package, so that a server which does not choose that backend never imports flash_ck.
"""

from typing import Any

_NAME = "FLASH_CK"
_BACKEND = "flash_ck.integrations._vllm.Backend"


def register() -> Any:
    """Gives the backend's member of vLLM's enum; or None, and does nothing, in a vLLM that is too old for it."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:
        return None
    if not hasattr(AttentionBackendEnum, "register"):
        return None
    if not AttentionBackendEnum.CUSTOM.is_overridden():  # it may be another plugin's
        register_backend(AttentionBackendEnum.CUSTOM, _BACKEND)
    if _NAME not in AttentionBackendEnum.__members__:
        register_backend(_NAME, _BACKEND)
        # A spawned engine unpickles its configuration before it loads the plugins, when the name does not exist yet.
        AttentionBackendEnum[_NAME].__reduce_ex__ = lambda protocol: (register, ())
    return AttentionBackendEnum[_NAME]
