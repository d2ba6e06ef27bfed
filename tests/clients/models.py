"""Small transformers models, and what they are compared on."""

import copy

import torch
import transformers

SIZES = {"vocab_size": 100, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": None}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES),
    "mistral": lambda: transformers.MistralConfig(**SIZES, sliding_window=5),
    "gemma2": lambda: transformers.Gemma2Config(
        **SIZES, sliding_window=5, attn_logit_softcapping=1.0, query_pre_attn_scalar=16
    ),
    "gemma4": lambda: transformers.Gemma4TextConfig(
        **SIZES, sliding_window=5, layer_types=["sliding_attention", "full_attention"], hidden_size_per_layer_input=0
    ),  # whose second layer has a head dim of 512
    "gpt_oss": lambda: transformers.GptOssConfig(
        **SIZES, sliding_window=5, num_local_experts=2, num_experts_per_tok=2, experts_implementation="eager"
    ),
}
LENGTH = 12
DOCUMENTS = [8, 4]


def build(config, implementation, dtype=torch.float32, device="cpu", kind=transformers.AutoModelForCausalLM):
    """The same weights each time, and those that bf16 can hold."""
    torch.manual_seed(0)
    model = kind.from_config(copy.deepcopy(config), attn_implementation="eager").bfloat16().to(device, dtype).eval()
    if implementation != "eager":
        weights = model.state_dict()
        model = kind.from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.bfloat16)
        model = model.bfloat16().to(device, dtype).eval()
        model.load_state_dict(weights)
    return model


def pair(name):
    return [build(CONFIGS[name](), implementation) for implementation in ("ck", "eager")]


def inputs(kind, device="cpu"):
    tokens = torch.randint(1, 100, (2, LENGTH), generator=torch.Generator().manual_seed(1))
    left = (torch.arange(LENGTH) >= torch.tensor([[0], [4]])).long()
    found = {
        "plain": {"input_ids": tokens},
        "left": {"input_ids": tokens, "attention_mask": left},
        "right": {"input_ids": tokens, "attention_mask": left.flip(1)},
        "packed": {"input_ids": tokens[:1], "position_ids": torch.cat([*map(torch.arange, DOCUMENTS)])[None]},
    }[kind]
    return {name: x.to(device) for name, x in found.items()}


def train_step(model, batch):
    """The logits of the real tokens, and the gradient of every weight."""
    if "position_ids" in batch and model.config._attn_implementation == "eager":  # it does not always part documents
        logits = torch.cat([model(document).logits for document in batch["input_ids"].split(DOCUMENTS, 1)], 1)
    else:
        logits = model(**batch, use_cache=False).logits
    logits = logits[batch["attention_mask"].bool()] if "attention_mask" in batch else logits
    gradients = torch.autograd.grad(logits.float().square().mean(), list(model.parameters()))
    return logits.detach().float(), torch.cat([gradient.float().flatten() for gradient in gradients])


def assert_as_good_as_eager(name, implementation, device):
    """In bf16, against eager attention in fp32, with eager attention in bf16 as the yardstick."""
    config = CONFIGS[name]()
    settings = ((implementation, torch.bfloat16), ("eager", torch.bfloat16), ("eager", torch.float32))
    models = [build(config, *setting, device) for setting in settings]
    for kind in ("plain", "left", "right", "packed"):
        steps = [train_step(model, inputs(kind, device)) for model in models]
        for factor, found, plain, exact in zip((2, 3), *steps, strict=True):
            assert (found - exact).norm() <= factor * (plain - exact).norm(), (name, kind)

    batch = inputs("left", device)
    generated = models[0].generate(
        **batch, max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 4), value=1)
    whole = {
        "input_ids": generated.sequences,
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
    }
    plain, exact = (model(**whole).logits[:, LENGTH - 1 : -1].float() for model in models[1:])
    assert (torch.stack(generated.logits, 1) - exact).norm() <= 2 * (plain - exact).norm(), (name, "generate")
