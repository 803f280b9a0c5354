"""The steps of transformers models that are measured: real widths, random weights, and fewer layers where stated."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

Step = Callable[[], Tensor]

# What a miniature gets for each of these settings, if its config has the setting.
_MINIATURE = {
    "num_hidden_layers": 2,
    "num_layers": 2,
    "hidden_size": 32,
    "d_model": 32,
    "intermediate_size": 32,
    "d_ff": 32,
    "num_attention_heads": 2,
    "num_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 64,
}


def infer(model: Any, tokens: Tensor) -> Step:
    return torch.no_grad()(lambda: model(tokens)[0])


def train(model: Any, tokens: Tensor) -> Step:
    """Both passes, with a gradient for every weight. An optimizer would only add the same time to both sides."""

    def step() -> Tensor:
        output = model(tokens, use_cache=False)[0]
        output.float().square().mean().backward()
        model.zero_grad()
        return output.detach()

    return step


@torch.no_grad()
def generate(model: Any, tokens: Tensor, count: int, rewind: bool) -> Step:
    """Prefill now, and decode in each step. The tokens are given, so that both sides decode the same ones."""
    cache = model(tokens, use_cache=True).past_key_values
    following = tokens[:, :count].split(1, dim=1)

    @torch.no_grad()
    def step() -> Tensor:
        logits = [model(token, past_key_values=cache, use_cache=True).logits for token in following]
        if rewind:
            cache.crop(-count)
        return torch.cat(logits, dim=1)

    return step


@dataclass(frozen=True)
class LanguageModel:
    model_class: str
    config: dict[str, Any]
    size: tuple[int, int]  # (batch, tokens)
    prepare: Callable[[Any, Tensor], Step]
    description: str

    def __str__(self) -> str:
        return self.description

    def miniature(self) -> "LanguageModel":
        """The same kinds of layer with two heads, on a few tokens: small enough for any machine."""
        config = {key: _MINIATURE.get(key, value) for key, value in self.config.items()}
        return replace(self, config=config, size=(min(2, self.size[0]), 20))

    def build(self, device: torch.device, dtype: torch.dtype) -> Any:
        import transformers  # Slow to import, and most commands do without it.

        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**self.config)
        with device:
            model = getattr(transformers, self.model_class).from_config(config, dtype=dtype, attn_implementation="sdpa")
        return model.eval()

    def inputs(self, model: Any, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        torch.manual_seed(0)
        return {"tokens": torch.randint(model.config.vocab_size, self.size, device=device)}


# The width of the 4B model, which is Z-Image's and Flux.2 klein's text encoder.
_qwen3 = partial(
    LanguageModel,
    "AutoModelForCausalLM",
    {
        "model_type": "qwen3",
        "num_hidden_layers": 8,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 4096,
    },
    (1, 8192),
)
_T5_XXL = {"model_type": "t5", "num_layers": 6, "d_model": 4096, "d_ff": 10240, "num_heads": 64, "vocab_size": 4096}
_BERT = {
    "model_type": "bert",
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "vocab_size": 30522,
}

LANGUAGE_MODELS = {
    "qwen3-prefill": _qwen3(infer, "Qwen3-4B, prefill of 8,192 tokens, 8 of 36 layers"),
    "qwen3-train": _qwen3(train, "Qwen3-4B, training on 8,192 tokens, 8 of 36 layers"),
    "qwen3-generate": _qwen3(
        partial(generate, count=16, rewind=True), "Qwen3-4B, decoding 16 tokens after 8,192, 8 of 36 layers"
    ),
    # No length comes twice, so each side pays for whatever it prepares for a new one.
    "qwen3-new-lengths": _qwen3(
        partial(generate, count=4, rewind=False), "Qwen3-4B, decoding 4 more tokens from 8,192 on, 8 of 36 layers"
    ),
    "t5-xxl": LanguageModel(
        "AutoModelForTextEncoding", _T5_XXL, (1, 512), infer, "T5-XXL's encoder, 512 tokens, 6 of 24 layers"
    ),
    "bert-train": LanguageModel(
        "AutoModel", _BERT, (16, 512), train, "BERT-base, training on 16 x 512 tokens, dropout 0.1"
    ),
}
