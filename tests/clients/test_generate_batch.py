"""transformers' continuous batching by "ck". Each request is compared with eager attention on that request alone."""

import pytest
import torch
from packaging.version import Version
from torch.utils._pytree import tree_map_only

import flash_ck

transformers = pytest.importorskip("transformers", minversion="5.17")

from transformers.generation.continuous_batching import input_outputs, model_runner  # noqa: E402

from flash_ck.integrations._transformers import paged  # noqa: E402
from tests.clients import architectures, models  # noqa: E402

NEW_TOKENS = 7
PAGE = 4
PAGE_SIZE = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"


@pytest.fixture(autouse=True)
def registered():
    flash_ck.integrations.transformers.register()


def prompts():
    """Longer and shorter than a window, a page and a step. Two share their first pages."""
    tokens = torch.randint(2, 100, (60,), generator=torch.Generator().manual_seed(2)).tolist()
    return [tokens[:23], tokens[23:24], tokens[24:27], tokens[27:38], tokens[:9] + tokens[40:45], tokens[50:56]]


def serve(model, **settings):
    """The new tokens of each request, and their log-probabilities."""
    settings = {PAGE_SIZE: PAGE, "num_blocks": 64, "max_batch_tokens": 16, "return_logprobs": True} | settings
    results = model.generate_batch(
        prompts(),
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**settings),
    )
    assert not (errors := {result.error for result in results.values()} - {None}), errors
    by_prompt = {tuple(result.prompt_ids): result for result in results.values()}
    results = [by_prompt[tuple(prompt)] for prompt in prompts()]
    return [result.generated_tokens for result in results], torch.tensor([result.logprobs for result in results])


@torch.no_grad()
def logprobs_of(model, generated):
    rows = []
    for prompt, tokens in zip(prompts(), generated, strict=True):
        logits = model(torch.tensor([prompt + tokens[:-1]], device=model.device)).logits[0, -NEW_TOKENS:]
        rows.append(logits.float().log_softmax(-1)[range(NEW_TOKENS), tokens].cpu())
    return torch.stack(rows)


def assert_matches_eager(ours, eager, **settings):
    generated, logprobs = serve(ours, **settings)
    torch.testing.assert_close(logprobs, logprobs_of(eager, generated), atol=1e-4, rtol=1e-4)
    assert ours.config._attn_implementation == "ck"


@pytest.mark.parametrize("name", models.CONFIGS)
def test_it_matches_eager_and_reads_the_cache_in_place(name, use_backend):
    calls = use_backend("torch").calls
    assert_matches_eager(*models.pair(name))
    paged_calls = [call for call in calls if call.block_table is not None]
    assert len({call.k.untyped_storage().data_ptr() for call in paged_calls}) in (1, 2)  # or a tensor for each layer
    assert all(call.k.shape[:-2] == call.q.shape[:-2] for call in calls if call.block_table is None)
    assert any(call.appended for call in calls) == (name == "llama")  # transformers has no table for sliding layers


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_steps_are_fit_for_cuda_graphs(name, monkeypatch):
    """Steps are padded, keep the numbers and shapes of the first that had their key, and cannot read a value."""
    captured, compute, attend = {}, model_runner.ModelRunner.compute_batch, paged.attend
    steps = []

    def replay(runner, model, batch):
        runner.inputs_and_outputs.use_cuda_graph_varlen = True  # in some releases, only this pads the longest lengths
        steps.append(runner.inputs_and_outputs._get_graph_key())
        compute(runner, model, captured.setdefault(steps[-1], batch))

    def attend_without_values_too(*arguments, **options):
        without_values = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (arguments, options))
        attend(*without_values[0], **without_values[1])
        return attend(*arguments, **options)

    monkeypatch.setattr(model_runner.ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), False)
    monkeypatch.setattr(model_runner.ModelRunner, "compute_batch", replay)
    monkeypatch.setattr(paged, "attend", attend_without_values_too)
    assert_matches_eager(*models.pair(name), q_padding_interval_size=8, kv_padding_interval_size=64)
    assert len(captured) < len(steps)


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="transformers cannot batch these yet")
def test_models_that_do_not_attend_to_what_they_cache():
    assert_matches_eager(*architectures.tiny_pair("deepseek_v3"))  # it expands latents, which transformers gathers
    with pytest.raises(AssertionError, match="changes its keys or values after caching them"):
        serve(architectures.tiny_pair("jetmoe")[0])
    with pytest.raises(AssertionError, match="a mask, bias or sinks that the model computes"):
        serve(architectures.tiny_pair("doge")[0])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("page", [PAGE, 16])
def test_on_a_gpu(name, page):
    settings = (("ck", torch.bfloat16), ("eager", torch.bfloat16), ("eager", torch.float32))
    ours, *eager = (models.build(models.CONFIGS[name](), *setting, "cuda") for setting in settings)
    graphs = name != "gpt_oss"  # its experts are routed on the host
    generated, logprobs = serve(ours, use_cuda_graph=graphs, **{PAGE_SIZE: page})
    plain, exact = (logprobs_of(model, generated) for model in eager)
    assert (logprobs - exact).norm() <= 2 * (plain - exact).norm()


@pytest.mark.gpu
def test_no_step_starts_before_its_buffers_are_cleared(monkeypatch):
    clear, compute = input_outputs.ContinuousBatchingIOs._reset_static_tensors, model_runner.ModelRunner.compute_batch
    cleared, were_ready = torch.cuda.Event(), []

    def clear_slowly(buffers, *arguments, **options):
        clear(buffers, *arguments, **options)
        if buffers.device.type == "cuda":
            torch.cuda._sleep(10**9)  # clocks
            cleared.record()

    def note_and_compute(*arguments, **options):
        were_ready.append(cleared.query())
        return compute(*arguments, **options)

    monkeypatch.setattr(input_outputs.ContinuousBatchingIOs, "_reset_static_tensors", clear_slowly)
    monkeypatch.setattr(model_runner.ModelRunner, "compute_batch", note_and_compute)
    serve(models.build(models.CONFIGS["gemma2"](), "ck", torch.bfloat16, "cuda"), use_async_batching=True)
    assert were_ready and all(were_ready)
