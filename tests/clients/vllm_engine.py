"""The real vLLM engine on flash_ck, against transformers. `.ci/vllm` installs vLLM and runs this.

vLLM's CPU worker patches torch for good, so pytest collects this file only when it is named, and it runs alone.
"""

from tests.clients import vllm_on_cpu  # isort: skip

import contextlib
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
import vllm
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

import flash_ck_vllm
from benchmarks import serving
from tests.clients import models
from tests.support import backends, tolerance

SIZES = models.SIZES | {"max_position_embeddings": 128}
SLIDING = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES),
    "window and softcap": lambda: transformers.Gemma2Config(**SIZES, **SLIDING, attn_logit_softcapping=1.0),
    "window and sinks": lambda: transformers.GraniteSWAConfig(**SIZES, **SLIDING, attention_multiplier=0.1),
    "head dim 512": lambda: transformers.LlamaConfig(**SIZES | {"head_dim": 512, "num_attention_heads": 2}),
    "alibi": lambda: transformers.BloomConfig(vocab_size=100, hidden_size=128, n_head=2, initializer_range=0.1),
}
TOKEN_BUDGET = 32  # of one step, so the longer prompts are cut


def deepseek(**changes):
    sizes = {name: SIZES[name] for name in SIZES.keys() - {"head_dim", "num_key_value_heads"}}
    sizes |= {"num_key_value_heads": 4, "q_lora_rank": 32, "first_k_dense_replace": 2}
    return transformers.DeepseekV3Config(**sizes | changes)


def prompts(*lengths):
    return [torch.randint(3, 100, (length,)).tolist() for length in lengths]


def save(config, folder, kind=transformers.AutoModelForCausalLM):
    """Gives transformers' model in float64, and in the engine's dtype."""
    # fp16's bounds are eight times as tight, but vLLM refuses it for Gemma.
    dtype = torch.bfloat16 if config.model_type == "gemma2" else torch.float16
    model = models.build(config, "eager", dtype, kind=kind)
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):  # they start too small to matter
            weight.data.uniform_(1, 4)
    model.save_pretrained(folder)
    return [kind.from_pretrained(folder, dtype=each, attn_implementation="eager") for each in (torch.float64, dtype)]


@contextlib.contextmanager
def engine(folder, **options):
    defaults = {"attention_backend": "FLASH_CK", "dtype": "auto", "block_size": 16, "max_model_len": 128}
    defaults |= {"max_num_batched_tokens": TOKEN_BUDGET, "max_num_seqs": 4, "skip_tokenizer_init": True}
    defaults |= {"logprobs_mode": "raw_logits", "max_logprobs": 100}
    with vllm_on_cpu.engine(folder, **defaults | options) as llm:
        yield llm


def assert_close(actual, exact, plain):
    """No further from the truth than the bounds allow, with transformers in the same dtype as the yardstick."""
    least = tolerance.floor(exact, 0, plain.dtype)
    tolerance.assert_within("result", actual, exact, plain, tolerance.FORWARD_FACTOR, least)


@torch.no_grad()
def generate_and_compare(llm, references, given, new_tokens=4, cache=lambda: None):
    """Every logit of every new token."""
    sampling = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, logprobs=100, detokenize=False)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in given], sampling, use_tqdm=False)
    actual, expected = [], []
    for prompt, result in zip(given, results, strict=True):
        (output,) = result.outputs
        actual += [[found[token].logprob for token in range(100)] for found in output.logprobs]
        tokens = torch.tensor([prompt + list(output.token_ids[:-1])])
        expected.append([model(tokens, past_key_values=cache()).logits[0, -new_tokens:] for model in references])
    assert_close(torch.tensor(actual), *map(torch.cat, zip(*expected, strict=True)))
    return results


@pytest.fixture
def query_counts(backend, monkeypatch):
    """Of each call's requests. They are read at the time, since the engine refills its buffers."""
    counts, forward = [], backends.Poisoning.forward

    def counting(self, call, *outputs):
        counts.append(call.cu_seqlens_q.diff().tolist())
        forward(self, call, *outputs)

    monkeypatch.setattr(backends.Poisoning, "forward", counting)
    return counts


@pytest.mark.parametrize("name", CONFIGS)
def test_chunked_prefills_mixed_batches_and_a_cached_prefix(query_counts, name, tmp_path):
    references, given = save(CONFIGS[name](), tmp_path), prompts(3, 70, 20)
    with engine(tmp_path, attention_backend="CUSTOM" if name == "llama" else "FLASH_CK") as llm:
        query_counts.clear()
        generate_and_compare(llm, references, given)
        assert any(1 in counts and max(counts) == TOKEN_BUDGET - 1 for counts in query_counts)
        (result,) = generate_and_compare(llm, references, [given[1][:66] + given[0]], new_tokens=2)
        assert result.num_cached_tokens == 64


class Fp8Cache(transformers.DynamicCache):
    def update(self, k, v, *others, **more):
        return super().update(*(x.to(torch.float8_e4m3fn).to(x.dtype) for x in (k, v)), *others, **more)


def test_an_fp8_cache_whose_blocks_are_laid_out_by_head(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "LBHNC")
    references = save(CONFIGS["llama"](), tmp_path)
    with engine(tmp_path, kv_cache_dtype="fp8") as llm:
        generate_and_compare(llm, references, prompts(3, 40), cache=Fp8Cache)
        tokens, _ = serving.serve(llm, serving.Load(requests=2, longest_prompt=3, new_tokens=4))
        assert 2 * (1 + 4) <= tokens <= 2 * (3 + 4)
    cache = backend.calls[-1].k
    assert cache.dtype == torch.float8_e4m3fn and cache.stride(2) > cache.stride(1)


def test_mla(backend, tmp_path, monkeypatch):
    """Requests of up to 8 tokens read the latents, and the others expand them, the cached ones included."""
    monkeypatch.setattr("flash_ck.integrations._vllm.mla.FlashCKMLAMetadataBuilder.reorder_batch_threshold", 8)
    references, given = save(deepseek(), tmp_path), prompts(3, 70, 20)
    with engine(tmp_path) as llm:
        backend.calls.clear()
        generate_and_compare(llm, references, given)
        (result,) = generate_and_compare(llm, references, [given[1][:66] + given[0]], new_tokens=2)
        assert result.num_cached_tokens == 64
    kinds = {(call.q.shape[-1], call.v.data_ptr() == call.k.data_ptr(), call.window_right) for call in backend.calls}
    assert kinds == {(576, True, 0), (192, False, 0), (192, False, -1)}


def test_mla_in_an_fp8_cache(backend, tmp_path):
    references = save(deepseek(), tmp_path)
    with engine(tmp_path, kv_cache_dtype="fp8") as llm:
        generate_and_compare(llm, references, prompts(3, 40), cache=Fp8Cache)
    assert backend.calls[-1].k.dtype == torch.float8_e4m3fn


def test_speculative_tokens(query_counts, tmp_path):
    """The model drafts for itself."""
    references = save(CONFIGS["llama"](), tmp_path)
    drafter = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 2}
    with engine(tmp_path, speculative_config=drafter | {"attention_backend": "FLASH_CK"}) as llm:
        query_counts.clear()
        generate_and_compare(llm, references, prompts(3, 20), new_tokens=7)
    assert [3, 3] in query_counts


@torch.no_grad()
def test_an_encoder(query_counts, tmp_path):
    sizes = {name: SIZES[name] for name in SIZES.keys() - {"head_dim", "num_key_value_heads"}}
    references = save(transformers.BertConfig(**sizes | {"num_attention_heads": 2}), tmp_path, transformers.AutoModel)
    given, pooler = prompts(3, 70, 20), vllm.config.PoolerConfig(task="token_embed", use_activation=False)
    transformers.BertTokenizer().save_pretrained(tmp_path)  # a pooling engine does not start without one
    options = {"pooler_config": pooler, "max_num_batched_tokens": 128, "skip_tokenizer_init": False}
    with engine(tmp_path, runner="pooling", **options) as llm:
        results = llm.encode([{"prompt_token_ids": x} for x in given], pooling_task="token_embed", use_tqdm=False)
    expected = [torch.cat([model(torch.tensor([x])).last_hidden_state[0] for x in given]) for model in references]
    assert_close(torch.cat([result.outputs.data for result in results]), *expected)
    assert query_counts[-1] == [3, 20, 70]


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        (lambda: transformers.LlamaConfig(**SIZES | {"head_dim": 520}), {}, "head_size not supported"),
        (lambda: transformers.LlamaConfig(**SIZES | {"head_dim": 24}), {"kv_cache_dtype": "fp8"}, "multiples of 16"),
        (CONFIGS["llama"], {"dtype": "float32"}, "'dtype not supported"),
        (CONFIGS["llama"], {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported.*got fp8_e5m2"),
        (lambda: deepseek(kv_lora_rank=1024), {}, "up to 576, got 1088"),
    ],
    ids=["head dim 520", "narrow fp8 rows", "fp32", "e5m2", "wide MLA"],
)
def test_what_is_lacking_is_refused_at_start_up(config, options, reason, tmp_path):
    config = config()
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=reason), engine(tmp_path, load_format="dummy", **{"dtype": "half"} | options):
        pass


def test_another_plugins_custom_backend_is_left_alone():
    load_general_plugins()
    register_backend(AttentionBackendEnum.CUSTOM, "other.Backend")
    try:
        flash_ck_vllm.register()
        assert AttentionBackendEnum.CUSTOM.get_path() == "other.Backend"
    finally:
        AttentionBackendEnum.CUSTOM.clear_override()
        flash_ck_vllm.register()


SPAWNED = """
import pickle, sys
assert pickle.load(sys.stdin.buffer).name == "FLASH_CK"
from vllm.plugins import load_general_plugins
load_general_plugins()
assert "flash_ck" not in sys.modules
"""


def test_a_new_process_unpickles_the_name_and_loads_the_plugin_without_flash_ck():
    load_general_plugins()
    subprocess.run([sys.executable, "-c", SPAWNED], input=pickle.dumps(AttentionBackendEnum.FLASH_CK), check=True)
