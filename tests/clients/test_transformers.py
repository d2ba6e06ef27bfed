"""attn_implementation="ck", and "flash_attention_2" and "_3" over compat, against transformers' eager attention."""

import contextlib

import pytest
import torch

import flash_ck
from tests.clients.launch import launch
from tests.support import backends

transformers = pytest.importorskip("transformers", minversion="5.17")
huggingface_hub = pytest.importorskip("huggingface_hub")

from tests.clients import architectures, models  # noqa: E402
from tests.clients.architectures import tiny_pair  # noqa: E402
from tests.clients.models import pair  # noqa: E402

NAMES = list(models.CONFIGS)


@pytest.fixture(autouse=True)
def registered():
    flash_ck.integrations.transformers.register()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", ["plain", "left", "right", "packed"])
def test_training(name, kind):
    assert_same(*(models.train_step(model, models.inputs(kind)) for model in pair(name)))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["plain", "left"])
def test_generate(name, cache, kind):
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options["cache_implementation"] = cache
    assert_same(*(model.generate(**models.inputs(kind), **options).logits for model in pair(name)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu(name):
    models.assert_as_good_as_eager(name, "ck", "cuda")


@pytest.fixture
def calls(monkeypatch):
    found, select = [], flash_ck.backends.select
    monkeypatch.setattr(
        flash_ck.backends, "select", lambda q: backends.Poisoning(select(q), found, contextlib.nullcontext)
    )
    return found


def test_the_usual_masks_are_never_built(calls):
    model = pair("mistral")[0]
    for kind in ("plain", "left", "packed"):
        model(**models.inputs(kind), use_cache=False)
    plain, padded, packed = calls[::2]
    assert {(call.window_left, call.window_right) for call in calls} == {(4, 0)}
    assert all(call.bias is None for call in calls)
    assert plain.attn_mask is None and padded.attn_mask.shape == (2, 1, 1, 12)
    assert packed.attn_mask is None and packed.cu_seqlens_q.tolist() == [0, 8, 12]


def test_gemma_4_has_wide_heads(calls):
    pair("gemma4")[0](**models.inputs("plain"))
    assert [call.q.shape[-1] for call in calls] == [64, 512]


@pytest.mark.parametrize("kind", ["plain", "left"])
def test_deepseek_v32_decodes_by_its_lists(calls, kind):
    sizes = {name: models.SIZES[name] for name in models.SIZES.keys() - {"head_dim", "num_key_value_heads"}}
    sizes |= {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "first_k_dense_replace": 2}
    config = transformers.DeepseekV32Config(**sizes, index_topk=5, index_n_heads=16)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    assert_same(
        *(models.build(config, name).generate(**models.inputs(kind), **options).logits for name in ("ck", "eager"))
    )
    assert [call.indices is not None for call in calls] == [False] * 2 + [True] * 4


def test_a_key_that_a_model_lists_twice_counts_once():
    q, (k, v), indices = torch.randn(1, 2, 1, 8), torch.randn(2, 1, 2, 9, 8), torch.tensor([[[7, 2, 7, -1, 9]]])
    out, _ = transformers.AttentionInterface()["ck"](torch.nn.Module(), q, k, v, None, indices=indices)
    assert_same(
        out, torch.nn.functional.scaled_dot_product_attention(q, k[:, :, [2, 7]], v[:, :, [2, 7]]).transpose(1, 2)
    )


def test_packed_lengths_as_keywords():
    (ours, eager), batch, ends = pair("llama"), models.inputs("packed"), torch.tensor([0, 8, 12])
    lengths = {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 8, "max_length_k": torch.tensor(8)}
    assert_same(ours(**batch, **lengths).logits, eager(**batch, use_cache=False).logits)


def flattened(lengths, device="cpu", **options):
    """Some documents, and the collator's batch of them."""
    documents = [torch.randint(32, 96, (1, length)) for length in lengths]
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": x[0].tolist()} for x in documents])
    batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items() if name != "labels"}
    return [x.to(device) for x in documents], batch


def one_by_one(model, documents):
    return torch.cat([model(input_ids=x).logits for x in documents], 1)


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss", "opt", "bert"])
@pytest.mark.parametrize("extra", ["nothing", "a mask of ones", "lengths"])
def test_flattened_documents_stay_apart(model_type, extra, calls):
    ours, eager = tiny_pair(model_type)
    documents, batch = flattened([7, 1, 4], return_flash_attn_kwargs=extra == "lengths")
    if extra == "a mask of ones":
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    assert_same(ours(**batch).logits, one_by_one(eager, documents))
    assert all(call.cu_seqlens_q.tolist() == [0, 7, 8, 12] for call in calls)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
@pytest.mark.parametrize("compiled", [False, True])
def test_flattened_documents_on_a_gpu(name, compiled):
    torch.compiler.reset()
    settings = (("ck", torch.bfloat16), ("eager", torch.bfloat16), ("eager", torch.float32))
    ours, *eager = (models.build(models.CONFIGS[name](), *setting, "cuda") for setting in settings)
    ours = torch.compile(ours, fullgraph=name == "llama") if compiled else ours  # experts are routed on the host
    for lengths in ([70, 1, 40], [30, 150]):
        documents, batch = flattened(lengths, "cuda")
        plain, exact = (one_by_one(model, documents).float() for model in eager)
        assert (ours(**batch).logits - exact).norm() <= 2 * (plain - exact).norm()


def test_each_row_has_its_own_documents():
    ours, eager = tiny_pair("llama")
    (first, one), (second, two) = flattened([7, 5]), flattened([12])
    logits = ours(**{name: torch.cat((one[name], two[name])) for name in one}).logits
    assert_same(logits, torch.cat((one_by_one(eager, first), one_by_one(eager, second))))


@pytest.mark.parametrize("compiled", [False, True])
def test_positions_that_start_no_document(compiled):
    torch.compiler.reset()
    ours, eager = tiny_pair("llama", num_hidden_layers=1)
    ours = torch.compile(ours, fullgraph=True, backend="eager") if compiled else ours
    tokens = torch.randint(32, 96, (1, 6))
    for positions, mask in (([0, 1, 1, 5, 6, 2], [1] * 6), ([0, 1, 0, 2, 3, 4], [1, 1, 0, 1, 1, 1])):
        batch = {"position_ids": torch.tensor([positions]), "attention_mask": torch.tensor([mask])}
        assert_same(*(model(tokens, **batch).logits[batch["attention_mask"].bool()] for model in (ours, eager)))


@pytest.mark.parametrize("with_lengths", [False, True])
def test_documents_under_a_mask_of_no_usual_kind(with_lengths):
    ours, eager = tiny_pair("gemma3")
    documents, batch = flattened([10, 4], return_flash_attn_kwargs=with_lengths)
    batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])  # with these, its mask allows for images
    assert_same(ours(**batch).logits, one_by_one(eager, documents))


@pytest.mark.parametrize(("with_lengths", "states"), [(False, 12), (False, 9), (True, 9)])
def test_documents_do_not_divide_the_states_of_an_encoder(with_lengths, states):
    ours, eager = tiny_pair("bert", is_decoder=True, add_cross_attention=True)
    documents, batch = flattened([7, 5], return_flash_attn_kwargs=with_lengths)
    encoded = {"encoder_hidden_states": torch.randn(1, states, architectures.WIDTH)}
    assert_same(ours(**batch, **encoded).logits, torch.cat([eager(x, **encoded).logits for x in documents], 1))


def test_documents_do_not_divide_an_image():
    ours, eager = tiny_pair("clip_vision_model")
    images, ends = torch.randn(2, 3, ours.config.image_size, ours.config.image_size), torch.tensor([0, 7, 12])
    found = ours(images, cu_seq_lens_q=ends, cu_seq_lens_k=ends, max_length_q=7, max_length_k=7)
    assert_same(found.last_hidden_state, eager(images).last_hidden_state)


def test_a_forward_pass_reads_the_positions_once():
    ours, batch = tiny_pair("llama", num_hidden_layers=4)[0], flattened([7, 5])[1]
    with torch.profiler.profile() as profile:
        cache = ours(**batch).past_key_values
        ours(batch["input_ids"][:, :1], past_key_values=cache)
    assert [event.name for event in profile.events()].count("aten::nonzero") == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_where_only_later_layers_extend_the_mask(reentrant):
    layers = {"layer_types": ["sliding_attention", "heavily_compressed_attention", "compressed_sparse_attention"]}
    layers |= {"num_hidden_layers": 3, "mlp_layer_types": ["moe"] * 3}
    results = []
    for model in tiny_pair("deepseek_v4", **layers):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        logits = model.train()(torch.arange(32, 44)[None], use_cache=False).logits
        logits.square().mean().backward()
        results.append((logits, [weight.grad for weight in model.parameters()]))
    assert_same(*results)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_model_may_read_and_write_its_mask(mode):
    ours, eager = tiny_pair("mistral")
    batch, states = models.inputs("right"), torch.empty(2, models.LENGTH, 1)
    with mode():
        masks = [
            transformers.masking_utils.create_sliding_window_causal_mask(
                model.config, states, batch["attention_mask"], None
            )
            for model in (ours, eager)
        ]
        assert torch.equal(*masks)
        for mask in masks:
            mask[:, :, :, 0].zero_()  # every query sees the first key
        assert_same(ours(batch["input_ids"], masks[0]).logits, eager(batch["input_ids"], masks[1]).logits)


def test_a_mask_is_refused_for_keys_that_it_does_not_describe():
    config, q, k = tiny_pair("llama")[0].config, torch.randn(1, 2, 4, 8), torch.randn(1, 2, 6, 8)
    mask = transformers.masking_utils.create_causal_mask(config, torch.empty(1, 4, 1), None, None)
    with pytest.raises(ValueError, match="a mask of 4 keys in a layer that has 6"):
        transformers.AttentionInterface()["ck"](torch.nn.Identity(), q, k, k, mask)


# One for each way in which a model can be unusual. `python -m tests.clients.architectures` tries them all.
SAMPLE = ("doge", "deepseek_v32", "deepseek_v4", "mllama", "gemma3", "qwen2_vl", "whisper", "git", "inkling2")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", [name for name in SAMPLE if name in architectures.model_classes()])
def test_an_architecture_matches_eager(model_type):
    verdict, reason = architectures.compare(model_type)
    assert verdict == "matched", reason
    assert "media" in reason or model_type not in ("mllama", "gemma3", "qwen2_vl")


def test_moshi_is_causal_without_a_mask():
    (ours, eager), tokens = tiny_pair("moshi"), torch.randint(32, 96, (2, 12))
    assert_same(ours(tokens).logits, eager(tokens, attention_mask=torch.ones_like(tokens)).logits)


@pytest.mark.parametrize("model_type", ["bloom", "mpt", "longformer", "gpt_neo", "deberta", "blip"])
def test_a_model_that_attends_by_itself_is_refused(model_type):
    with pytest.raises(ValueError, match=r'cannot use attn_implementation="ck".*; use "eager"'):
        tiny_pair(model_type)


@pytest.mark.parametrize("model_type", ["falcon", "gptj"])
def test_a_model_that_took_up_the_interface_lately(model_type):
    verdict, reason = architectures.compare(model_type)
    assert verdict in ("matched", "refused"), reason


def test_a_mask_of_the_users_own():
    mask = torch.zeros(2, 1, 12, 12).masked_fill(torch.rand(2, 1, 12, 12) < 0.3, torch.finfo(torch.float32).min)
    assert_same(*(model(**models.inputs("plain"), attention_mask=mask).logits for model in pair("llama")))


@pytest.mark.parametrize("architecture", ["chunked", "encoder", "local encoder", "position bias"])
def test_other_kinds_of_attention(architecture):
    sizes, batch = models.SIZES, models.inputs("right")
    if architecture == "position bias":
        config = transformers.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
        batch["decoder_input_ids"] = batch["input_ids"]
    elif architecture == "chunked":
        config = transformers.Llama4TextConfig(
            **sizes, attention_chunk_size=4, intermediate_size_mlp=32, num_local_experts=2
        )
    else:
        sizes = {name: value for name, value in sizes.items() if name not in ("head_dim", "num_key_value_heads")}
        config = (
            transformers.ModernBertConfig(**sizes, local_attention=6, cls_token_id=1, sep_token_id=2)
            if architecture == "local encoder"
            else transformers.BertConfig(**sizes)
        )
    both = (models.build(config, implementation, kind=transformers.AutoModel) for implementation in ("ck", "eager"))
    assert_same(*(model(**batch).last_hidden_state[batch["attention_mask"].bool()] for model in both))


@pytest.mark.parametrize("kind", ["left", "packed"])
def test_a_whole_model_compiles(kind):
    torch.compiler.reset()
    ours, eager = pair("mistral")
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert_same(*(models.train_step(model, models.inputs(kind)) for model in (compiled, eager)))


def test_flattened_documents_under_inductor(calls):
    torch.compiler.reset()
    ours, eager = tiny_pair("llama", num_hidden_layers=1)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True)
    for lengths in ([7, 5], [3, 9, 2], [17]):
        documents, batch = flattened(lengths)
        with torch.no_grad():
            logits = compiled(**batch, attention_mask=torch.ones_like(batch["input_ids"])).logits
        assert_same(logits, one_by_one(eager, documents))
    assert all(call.bias is None and call.window_right == 0 for call in calls)


@pytest.mark.parametrize("compiled", ["layers", "decoding"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_mask_made_outside_compiled_code(compiled, device, calls):
    torch.compiler.reset()
    dtype, backend = (torch.float32, "eager") if device == "cpu" else (torch.bfloat16, "inductor")
    config = transformers.MistralConfig(**models.SIZES | {"num_hidden_layers": 1}, sliding_window=5)
    ours, plain = (models.build(config, "ck", dtype, device) for _ in range(2))
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= models.inputs("left", device)
    if compiled == "layers":
        for layer in ours.model.layers:
            layer.compile(fullgraph=True, backend=backend)
        found, expected = (model(**models.inputs("left", device), use_cache=False).logits for model in (ours, plain))
    else:
        ours.forward = torch.compile(ours.forward, fullgraph=True, backend=backend)
        options |= {"cache_implementation": "static", "disable_compile": True}
        # The same tokens for both, so that a near tie cannot part them.
        options["prefix_allowed_tokens_fn"] = lambda *_: [7]
        found, expected = (torch.stack(model.generate(**options).logits) for model in (ours, plain))
    assert (found - expected).norm() <= 16 * torch.finfo(dtype).eps * expected.norm()
    assert all(call.bias is None for call in calls)


@pytest.mark.parametrize(
    "keyword", [{"output_attentions": True}, {"head_mask": torch.ones(4)}], ids=lambda k: next(iter(k))
)
def test_what_cannot_be_honoured_is_refused(keyword):
    with pytest.raises(ValueError, match=next(iter(keyword))):
        pair("llama")[0](**models.inputs("plain"), **keyword)


def test_a_pretrained_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        if not huggingface_hub.try_to_load_from_cache(name, "model.safetensors"):
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"), timeout=5)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except Exception as error:  # each release of the hub's client has its own kinds of network error
        pytest.skip(f"{name} cannot be downloaded: {error}")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="ck", dtype=torch.float32)
    batch = tokenizer(
        ["The capital of France is", "One, two, three, four, five, six,"], padding=True, return_tensors="pt"
    )
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(**batch, **options)
    model.set_attn_implementation("eager")
    torch.testing.assert_close(ours.logits, model.generate(**batch, **options).logits, atol=1e-3, rtol=1e-3)
    assert "Paris" in tokenizer.decode(ours.sequences[0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_flash_attention_2_and_3_over_compat(compat_site, device):
    launch("over_compat", compat_site, [device])
