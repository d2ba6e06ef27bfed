"""The tokens a second of vLLM on flash_ck and on another backend: a Llama of 8B's shape, with dummy weights.

The two engines share the GPU, each in a process of its own, and take turns at a load. Compare figures only within one
run.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

_LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 16384,
}
_ENGINE = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,  # or a repeat would skip its prefill
    "gpu_memory_utilization": 0.45,
    "kv_cache_memory_bytes": 17 << 30,  # the largest load takes 14 GiB
    "max_num_seqs": 64,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
}
_ROUNDS = 3


@dataclass(frozen=True)
class Load:
    requests: int
    longest_prompt: int  # the shortest is half of it
    new_tokens: int


_PREFILL, _DECODE = Load(16, 8192, 8), Load(64, 2048, 256)
_LOADS = {"auto": {"prefill-heavy": _PREFILL, "decode-heavy": _DECODE}, "fp8": {"fp8 cache": _DECODE}}  # by cache dtype


def serve(llm: Any, load: Load) -> tuple[int, float]:
    """The tokens that were read and written, and the seconds that it took."""
    from vllm import SamplingParams

    draw = random.Random(0)
    lengths = [draw.randint(load.longest_prompt // 2, load.longest_prompt) for _ in range(load.requests)]
    prompts = [{"prompt_token_ids": draw.choices(range(3, 100), k=length)} for length in lengths]
    sampling = SamplingParams(temperature=0, max_tokens=load.new_tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    results = llm.generate(prompts, sampling, use_tqdm=False)
    return sum(lengths) + sum(len(result.outputs[0].token_ids) for result in results), time.perf_counter() - start


@functools.cache
def _engine(backend: str, cache_dtype: str) -> Any:
    # By default vLLM reports its use, and finds its own address by aiming a socket at an outside one.
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    from vllm import LLM

    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(_LLAMA_8B))
        return LLM(model, attention_backend=backend, kv_cache_dtype=cache_dtype, **_ENGINE)


def _rate(backend: str, cache_dtype: str, load: Load) -> float:
    tokens, seconds = serve(_engine(backend, cache_dtype), load)
    return tokens / seconds


def _race(backends: tuple[str, str], cache_dtype: str) -> None:
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {backend: stack.enter_context(ProcessPoolExecutor(1, spawn)) for backend in backends}
        for name, load in _LOADS[cache_dtype].items():
            brief = replace(load, requests=8, new_tokens=8)
            for warming in [processes[backend].submit(_rate, backend, cache_dtype, brief) for backend in backends]:
                warming.result()
            rates: dict[str, list[float]] = {backend: [] for backend in backends}
            for number in range(_ROUNDS):
                for backend in backends[:: -1 if number % 2 else 1]:
                    rates[backend].append(processes[backend].submit(_rate, backend, cache_dtype, load).result())
            ours, theirs = (statistics.median(rates[backend]) for backend in backends)
            print(f"{name:<14} ck {ours:.0f}  {backends[1]} {theirs:.0f} tokens/s  {ours / theirs:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--peer", default="FLASH_ATTN", help="default: %(default)s, on Hopper FlashAttention-3")
    parser.add_argument("--caches", nargs="+", choices=_LOADS, default=list(_LOADS))
    options = parser.parse_args()
    for cache_dtype in options.caches:
        _race(("FLASH_CK", options.peer), cache_dtype)


if __name__ == "__main__":
    main()
