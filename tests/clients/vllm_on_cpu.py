"""Lets PyPI's vLLM, which is built for CUDA, run its engine on the CPU. Import this before vLLM.

The scheduler, the GPUs' model runner and the models are vLLM's own, unchanged. Triton interprets the runner's kernels,
for which TRITON_INTERPRET=1 must be set before torch is imported.
"""

import contextlib
import os

os.environ |= {
    # By default vLLM reports its use, and finds its own address by aiming a socket at an outside one.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "CUDA_VISIBLE_DEVICES": "",  # or vLLM turns Triton off, for want of a driver
}

import torch
import vllm
from vllm.config import get_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

# Of the library that this build lacks. The layers look these up, and with custom ops off never call them.
for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
    torch.library.define(f"_C::{name}", "(Tensor(a!) out, Tensor x) -> ()")
torch.ops._C.init_cpu_memory_env = lambda nodes: None

OPTIONS = {
    "enforce_eager": True,
    "compilation_config": {"mode": 0, "custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_memory_bytes": 2**24,
}


def _chosen_backend(selected_backend, attn_selector_config, num_heads=None):
    """The CPU's platform ignores the choice. Those of the GPUs validate it, and then take it."""
    chosen = selected_backend.get_class()
    if reasons := chosen.validate_configuration(
        device_capability=DeviceCapability(9, 0), **attn_selector_config._asdict()
    ):
        raise ValueError(f"{selected_backend.name} is refused: {reasons}")
    return selected_backend.get_path()


def _chosen_prefill(selector_config):
    return get_current_vllm_config().attention_config.mla_prefill_backend.get_class()


def _keeping_the_schedule(update):
    """For MLA, the CPU's platform turns chunked prefill and prefix caching off."""

    def keeping(config):
        scheduler, cache = config.scheduler_config, config.cache_config
        kept = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        update(config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = kept

    return keeping


type(current_platform).get_attn_backend_cls = staticmethod(_chosen_backend)
type(current_platform).get_mla_prefill_backend_cls = staticmethod(_chosen_prefill)
type(current_platform).check_and_update_config = staticmethod(
    _keeping_the_schedule(current_platform.check_and_update_config)
)
# vLLM would start a process for each architecture, to keep CUDA out of this one, and each would import vLLM anew.
registry._run_in_subprocess = lambda function: function()


@contextlib.contextmanager
def engine(folder, **options):
    with contextlib.ExitStack() as ending:
        ending.callback(cleanup_dist_env_and_memory)
        llm = vllm.LLM(str(folder), **OPTIONS | options)
        ending.callback(llm.llm_engine.engine_core.shutdown)  # or its finalizer would end the next engine's groups
        yield llm
