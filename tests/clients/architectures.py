"""Any architecture that transformers has, shrunk to a tiny model, under "ck" and under eager attention.

HF_HUB_OFFLINE=1 python -m tests.clients.architectures [model_type ...]
"""

import collections
import contextlib
import copy
import inspect
import re
import sys
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

import flash_ck

VOCABULARY, LENGTH, WIDTH, HEADS = 128, 12, 32, 2
PADS = torch.tensor([[0], [3]])
# Each size in a config takes the value of the first pattern that matches its whole name.
COUNTS = {
    r".*vocab_size.*|.*codebook_size": VOCABULARY,
    r"num_kv_shared_layers": 0,
    r"(?!num_feat_extract).*(layers|layer|depth|num_blocks)": 2,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r".*experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|.*n_groups|first_k_dense_replace|attn_layer_offset|n_shared_experts": 1,
    r"sliding_window(_size)?|attention_chunk_size|keep_window_size": 5,
    r"local_attention": 6,
    r"index_topk|indexer_budget|mm_tokens_per_image": 4,
    r"compress.*|heavily_compress.*|index_(block_size|topk_blocks|kpool)|mamba_chunk_size|attn_layer_period": 2,
    r"max_source_positions": 8,
    r".*(intermediate_size|ffn_dim|mlp_dim|d_ff|n_inner|dff).*": 2 * WIDTH,
}
WIDTHS = {
    r"mamba_(n|num)_heads": 4,
    r"mamba_d_ssm|vision_output_dim": 2 * WIDTH,
    r"qk_head_dim": WIDTH,
    r"rotary_dim": WIDTH // HEADS // 2,
    r"indexer_kv_heads": 1,
    r"o_groups|.*(heads|n_head)": HEADS,
    r".*(head_dim|head_size|d_kv|kv_channels|d_head|headdim|d_state)": WIDTH // HEADS,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|_rank|projection_dim|_width)": WIDTH,
    r"d_model|n_embd|dim|emb_dim|hidden_size_.*|upsample_groups|codebook_dim|condition_dim|.*hidden_dimension": WIDTH,
}
LAYERS = r"num_(hidden_)?layers|n_layers?"
UNSET = r"head_dim|vocab_size|num_key_value_heads|n_(routed|shared)_experts|num_experts_per_tok"  # but needed
DERIVED = r"_?out_(features|indices)|stage_names"
MULTIMODAL_ROPE = r"_vl|4v|ocr|omni|qwen3_5|qwen4|cosmos|glm_image"
# What no pattern can tell.
SETTINGS = {
    "chameleon": {"vocabulary_map": {"<image>": 100}, "vq_config": {"base_channels": 32, "channel_multiplier": [1]}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 1, "clip_qkv": 8.0}},
    "esm": {"pad_token_id": 0, "mask_token_id": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
MOST_WEIGHTS = 40_000_000
HEADS_BY_PREFERENCE = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")


def model_classes():
    """The name of one class for each model type."""
    names = dict(modeling_auto.MODEL_MAPPING_NAMES)
    for head in reversed(HEADS_BY_PREFERENCE):
        names |= getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")
    return {kind: name if isinstance(name, str) else name[0] for kind, name in sorted(names.items())}


def shrunk(settings, sizes, special_tokens):
    """A config's dictionary, with small sizes. Lists that have an entry for each layer keep one of each kind."""
    layers = next((n for name, n in settings.items() if re.fullmatch(LAYERS, str(name))), 0)
    per_layer = {name: x for name, x in settings.items() if isinstance(x, list) and 2 < len(x) == layers}
    kinds = [str(kind) for kind in zip(*(x for name, x in per_layer.items() if "type" in name), strict=True)]
    kept = sorted({0, 1, *map(kinds.index, kinds)})[:5]
    small = {}
    for key, value in settings.items():
        name = str(key)
        if re.fullmatch(DERIVED, name):
            continue
        if name in per_layer:
            value = [value[layer] for layer in kept]
        elif per_layer and re.fullmatch(LAYERS, name):
            value = len(kept)
        elif name == "per_layer_config" and value:
            value = {kept.index(int(n)): shrunk(x, sizes, special_tokens) for n, x in value.items() if int(n) in kept}
        elif name == "rope_parameters" and value and re.search(MULTIMODAL_ROPE, settings.get("model_type", "")):
            value = value | {"mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
        elif isinstance(value, dict):
            value = shrunk(value, sizes, special_tokens)
        elif re.search("cross_attention_layers|_indexes$|(layers|attn_layer)_indices$", name):
            value = [1]
        elif type(value) is int and re.search("token_(id|index)$|^(pad|bos|eos)_index$", name):
            value = value if value < 32 else special_tokens.setdefault(value, VOCABULARY - 1 - len(special_tokens))
        elif name == "image_size" and type(settings.get("patch_size")) is int and "depths" not in settings:
            value = 4 * settings["patch_size"]
        elif (type(value) is int and value > 0) or (value is None and re.fullmatch(UNSET, name)):
            value = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), value)
        small[key] = value
    return small


def tiny_config(model_class, sizes=COUNTS | WIDTHS, **settings):
    default = model_class.config_class()
    return type(default).from_dict(
        shrunk(default.to_dict(), sizes, {}) | SETTINGS.get(default.model_type, {}) | settings
    )


def build(model_class, config, implementation):
    torch.manual_seed(0)
    model = model_class._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)
    torch.manual_seed(0)
    for weight in model.parameters():
        # Gates that start at 0 would hide attention, and small weights would make it uniform.
        if weight.is_floating_point() and weight.numel():
            noise = torch.randn_like(weight)
            weight.data = noise * weight[0].numel() ** -0.5 if weight.dim() > 1 else weight.data + 0.3 * noise
    return model.eval()


def other_modalities(model, accepted):
    """Guesses at the images or sound of two samples. Eager attention tells which of them are right."""
    config = getattr(model.config, "vision_config", None) or getattr(model.config, "audio_config", None) or model.config
    size, patch = getattr(config, "image_size", None) or 64, getattr(config, "patch_size", None)
    size = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    images = torch.randn(2, getattr(config, "num_channels", 3), *size)
    if "aspect_ratio_ids" in accepted:
        tiles = images[:, None, None].expand(-1, 1, config.max_num_tiles, -1, -1, -1)
        ones = torch.ones(2, 1, dtype=torch.long)
        yield {"pixel_values": tiles, "aspect_ratio_ids": ones, "aspect_ratio_mask": torch.ones(tiles.shape[:3])}
    if "image_grid_thw" in accepted and isinstance(patch, int):
        grid, depth = torch.tensor([[1, 4, 4]] * 2), getattr(config, "temporal_patch_size", 1)
        yield {"pixel_values": torch.randn(32, 3 * depth * patch**2), "image_grid_thw": grid}
    if "pixel_values" in accepted:
        yield {"pixel_values": images}
        yield {"pixel_values": images, "image_sizes": torch.tensor([size] * 2)}
        yield {"pixel_values": images[:, None]}
        yield {"pixel_values": images[:, None].expand(-1, 3, -1, -1, -1), "image_sizes": torch.tensor([size] * 2)}
        yield {"pixel_values": images[:, None].repeat(1, getattr(config, "num_frames", 2), 1, 1, 1)}
    if "input_features" in accepted:
        bins = next(
            (getattr(config, name) for name in ("num_mel_bins", "input_feat_per_channel") if name in config), 80
        )
        yield {"input_features": torch.randn(2, bins, 16)}
        for width in {80, 128, getattr(config, "feature_projection_input_dim", getattr(config, "input_dim", bins))}:
            yield {"input_features": torch.randn(2, 16, width)}
    if "input_values" in accepted:
        yield {"input_values": torch.randn(2, 4000)}
        yield {"input_values": torch.randn(2, 1, 4000)}


def with_placeholders(model, accepted, tokens, media):
    """The tokens, with one placeholder for each feature of an image."""
    placeholder = getattr(model.config, "image_token_id", None)
    if placeholder is None or "pixel_values" not in media or "aspect_ratio_ids" in media:
        return {"input_ids": tokens}
    features = model.get_image_features(**media, return_dict=True).pooler_output
    count = sum(x.numel() for x in features) // model.get_input_embeddings().weight.shape[1] // 2
    tokens = torch.cat((tokens[:, :6], torch.full((2, count), placeholder), tokens[:, 6:]), 1)
    types = [name for name in ("token_type_ids", "mm_token_type_ids") if name in accepted]
    return {"input_ids": tokens, **dict.fromkeys(types, (tokens == placeholder).long())}


def real_results(output, real):
    """The floating-point results, less those of padding."""
    found = [output[name] for name in ("logits", "last_hidden_state") if output.get(name) is not None]
    found = [x for x in found or output.values() if isinstance(x, torch.Tensor) and x.is_floating_point()]
    found = [x[real] if real is not None and x.shape[:2] == real.shape else x for x in found]
    return torch.cat([x.flatten().nan_to_num(torch.nan, 0, 0) for x in found])


def forward(inputs, padded=None):
    def run(model):
        given, real = dict(inputs), None
        if padded:
            real = torch.arange(inputs["input_ids"].shape[1]) >= PADS
            real = real if padded == "left" else real.flip(1)
            given["attention_mask"] = real.long()
        return real_results(model(**given), real)

    return run


def generate(inputs, cache):
    def run(model):
        mask = {}
        if "input_ids" in inputs:
            mask["attention_mask"] = (torch.arange(inputs["input_ids"].shape[1]) >= PADS).long()
        options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        given = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
        return torch.stack(model.generate(**given, **mask, **options, num_beams=1, cache_implementation=cache).logits)

    return run


def uses(model):
    """Ways to call the model, by name."""
    torch.manual_seed(1)
    accepted, tokens = inspect.signature(model.forward).parameters, torch.randint(32, 96, (2, LENGTH))
    if type(last := getattr(model.config.get_text_config(), "eos_token_id", None)) is int:
        tokens[:, -1] = last  # CLIP pools there, and otherwise at a pad, whose result means nothing
    # As long as the encoder's input, so that lengths cannot tell cross-attention from self-attention.
    decoder = {"decoder_input_ids": tokens.flip(1)} if "decoder_input_ids" in accepted else {}
    inputs = {"text": {"input_ids": tokens, **decoder}} if "input_ids" in accepted else {}
    for media in other_modalities(model, accepted):
        with contextlib.suppress(Exception):
            text = with_placeholders(model, accepted, tokens, media) if "input_ids" in accepted else {}
            model(**media, **text, **decoder)
            inputs["media"] = {**media, **text, **decoder}
            break
    for name, given in inputs.items():
        if model.config.model_type != "moshi":  # in transformers 5.17, its eager attention needs a mask to be causal
            yield name, forward(given)
        if "input_ids" in given:
            yield f"{name}, left padding", forward(given, "left")
            yield f"{name}, right padding", forward(given, "right")
        if model.can_generate():
            yield f"{name}, generate", generate(given, None)
            yield f"{name}, static cache", generate(given, "static")


def outcome(use, model):
    torch.manual_seed(2)
    try:
        return use(model)
    except Exception as error:
        return error


def is_refusal(error):
    return isinstance(error, ValueError) and bool(re.search('attn_implementation="ck".*; use "', str(error)))


class Verdict(Exception):
    """One that needs no run."""


def eager_results(model_class, sizes):
    """A tiny config, and each use that eager attention can serve with its result."""
    config = tiny_config(model_class, sizes)
    with torch.device("meta"):
        outline = model_class._from_config(copy.deepcopy(config), attn_implementation="eager")
        ours = outcome(lambda x: model_class._from_config(x, attn_implementation="ck"), copy.deepcopy(config))
    if is_refusal(ours):
        raise Verdict("refused", repr(ours))
    if not any(re.search("Attention|Attn|MLA", type(layer).__name__) for layer in outline.modules()):
        raise Verdict("no attention", "")
    if outline.num_parameters() > MOST_WEIGHTS:
        raise MemoryError(f"{outline.num_parameters()} weights")
    eager = build(model_class, config, "eager")
    results = {name: (use, outcome(use, eager)) for name, use in uses(eager)}
    served = {
        name: (use, x) for name, (use, x) in results.items() if isinstance(x, torch.Tensor) and x.isfinite().all()
    }
    if not served:
        raise ValueError(f"no input suits it: {[x for _, x in results.values()][:1]}")
    return config, served


def tiny_pair(model_type, **settings):
    model_class = getattr(transformers, model_classes()[model_type])
    config = tiny_config(model_class, **settings)
    return [build(model_class, config, implementation) for implementation in ("ck", "eager")]


@torch.no_grad()
def compare(model_type):
    """A verdict, and what it rests on: "matched", "refused", "no attention", "not built", "crashed" or "differs"."""
    failures = []
    for sizes in (COUNTS | WIDTHS, COUNTS):  # the widths of some models must agree in ways that no pattern knows
        try:
            model_class = getattr(transformers, model_classes()[model_type])
            config, expected = eager_results(model_class, sizes)
            break
        except Verdict as verdict:
            return verdict.args
        except Exception as error:
            failures.append(repr(error))
    else:
        return "not built", failures[0]

    ours = outcome(lambda _: build(model_class, config, "ck"), None)
    if isinstance(ours, Exception):
        return "crashed", repr(ours)
    verdicts = collections.defaultdict(list)
    for name, (use, exact) in expected.items():
        if isinstance(found := outcome(use, ours), Exception):
            verdicts["refused" if is_refusal(found) else "crashed"].append(f"{name}: {found!r}")
        elif found.shape != exact.shape or not (found - exact).norm() <= 1e-4 * exact.norm():
            verdicts["differs"].append(name)
        else:
            verdicts["matched"].append(name)
    worst = next(verdict for verdict in ("differs", "crashed", "refused", "matched") if verdicts[verdict])
    return worst, "; ".join(verdicts[worst])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    flash_ck.integrations.transformers.register()
    counts = collections.Counter()
    for model_type in sys.argv[1:] or model_classes():
        verdict, reason = compare(model_type)
        counts[verdict] += 1
        print(f"{model_type}: {verdict}: {reason[:400]!r}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["differs"] or counts["crashed"]))
