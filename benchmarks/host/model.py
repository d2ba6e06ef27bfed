"""A Llama of TinyLlama-1.1B's shape with random weights, and the steps that are timed on it."""

import random
import time
from typing import Any

import torch
import transformers
from torch import Tensor

import flash_ck.integrations.transformers

_TINYLLAMA: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
_TINY: dict[str, Any] = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


class Llama:
    """A tiny one also shrinks every length and batch that it is given."""

    def __init__(self, device: torch.device, tiny: bool, layers: int | None = None) -> None:
        flash_ck.integrations.transformers.register()
        self._device, self._tiny = device, tiny
        config = transformers.LlamaConfig(**(_TINY if tiny else _TINYLLAMA), max_position_embeddings=8192)
        config.num_hidden_layers = layers or config.num_hidden_layers
        with device:
            self._model = transformers.AutoModelForCausalLM.from_config(
                config, attn_implementation="ck", dtype=torch.bfloat16
            )
        self._model.generation_config.update(eos_token_id=None, pad_token_id=0)

    def attend_by(self, implementation: str) -> None:
        self._model.set_attn_implementation(implementation)
        assert self._model.config._attn_implementation == implementation  # transformers may decline with a warning

    def layers(self) -> torch.nn.Module:
        """All but the output layer, ready to train."""
        return self._model.model.train()

    def _now(self) -> float:
        torch.get_device_module(self._device).synchronize()
        return time.perf_counter()

    def _tokens(self, batch: int, length: int) -> Tensor:
        shape = (min(batch, 2), 2 + length // 256) if self._tiny else (batch, length)
        return torch.randint(1, self._model.config.vocab_size, shape, device=self._device)

    def generate(self, batch: int, length: int, padded: bool, new_tokens: int) -> tuple[float, float]:
        """The seconds until the first new token, and those of the others. Padded prompts fill 1/8 of a row or more."""
        prompts = self._tokens(batch, length)
        batch, length = prompts.shape
        pads = torch.linspace(0, length * 7 // 8 if padded else 0, batch, device=self._device)
        real = torch.arange(length, device=self._device) >= pads[:, None]
        first_token: list[float] = []

        def note_first_token(tokens: Tensor, scores: Tensor) -> Tensor:
            if not first_token:
                first_token.append(self._now())
            return scores

        self._model.eval()
        start = self._now()
        self._model.generate(
            prompts * real,
            attention_mask=real.long(),
            max_new_tokens=2 if self._tiny else new_tokens,
            do_sample=False,
            logits_processor=transformers.LogitsProcessorList([note_first_token]),
        )
        return first_token[0] - start, self._now() - first_token[0]

    def train(self, length: int, draw: random.Random) -> float:
        """The seconds of a forward and a backward pass over one row of packed documents, of drawn lengths."""
        tokens = self._tokens(1, length)
        positions: list[int] = []
        while len(positions) < tokens.shape[1]:
            positions += range(draw.randint(1, tokens.shape[1] // 2))
        position_ids = torch.tensor([positions[: tokens.shape[1]]], device=self._device)
        self._model.train()
        start = self._now()
        self._model(tokens, position_ids=position_ids, labels=tokens, use_cache=False).loss.backward()
        self._model.zero_grad()
        return self._now() - start
