"""Which models can use "ck": those whose attention layers call transformers' attention interface."""

import functools
import sys
from typing import Any

import torch
from transformers import MODEL_MAPPING, AttentionInterface, PreTrainedConfig, PreTrainedModel

from flash_ck.integrations._transformers import NAME

_choose_implementation = PreTrainedModel.get_correct_attn_implementation


def _is_attention_layer(x: Any) -> bool:
    return isinstance(x, type) and issubclass(x, torch.nn.Module) and "Attention" in x.__name__


def _globals_of(model_class: type) -> list[Any]:
    """Those of the files that define a model of transformers or of the Hub. A user's own files may wrap any model."""
    files = {base.__module__ for base in model_class.__mro__}
    files = {name for name in files if name.startswith(("transformers.models.", "transformers_modules."))}
    return [x for name in files for x in vars(sys.modules[name]).values()]


def _serves_any_part(model_class: type, config: PreTrainedConfig) -> bool:
    """Parts that attend by themselves, such as some vision towers, are left to eager attention."""
    defined = _globals_of(model_class)
    served = any(isinstance(x, AttentionInterface) for x in defined) or not any(map(_is_attention_layer, defined))
    for table in defined if served else ():
        if isinstance(table, dict) and _is_attention_layer(table.get("eager")):  # a layer for each implementation
            table.setdefault(NAME, table["eager"])
    for name in config.sub_configs:
        part: Any = getattr(config, name, None)
        if getattr(part, "_attn_implementation", None) == NAME:
            part_class: Any = MODEL_MAPPING.get(type(part), model_class)
            if _serves_any_part(part_class[0] if isinstance(part_class, tuple) else part_class, part):
                served = True
            else:
                part._attn_implementation = "eager"
    return served


@functools.wraps(_choose_implementation)
def choose_implementation(self: PreTrainedModel, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
    """transformers accepts a registered name for any model, even one that would never call it."""
    if requested_attention == NAME and not _serves_any_part(type(self), self.config):
        raise ValueError(
            f'{type(self).__name__} cannot use attn_implementation="{NAME}", since it does not call transformers\' '
            f'attention interface; use "{"sdpa" if self._supports_sdpa else "eager"}"'
        )
    return _choose_implementation(self, requested_attention, *args, **kwargs)
