"""Small text encoders with random weights, and drawn pictures: enough to try the scripts with no download."""

import string
from typing import Any

from PIL import Image, ImageDraw
from transformers import CLIPTextConfig, CLIPTokenizer, T5Config, T5EncoderModel, T5Tokenizer

CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation
COLOURS = ("red", "green", "blue", "orange", "purple")


def clip(model_class: Any, width: int, suffix: str = "") -> dict[str, Any]:
    """A pipeline's `text_encoder` and `tokenizer` arguments. Every character is a token."""
    tokens = [*CHARACTERS, *(f"{character}</w>" for character in CHARACTERS), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = CLIPTokenizer(vocab={token: n for n, token in enumerate(tokens)}, merges=[], model_max_length=77)
    config = CLIPTextConfig(
        vocab_size=len(tokens),
        hidden_size=width,
        projection_dim=width,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return {f"text_encoder{suffix}": model_class(config), f"tokenizer{suffix}": tokenizer}


def t5(width: int, suffix: str = "") -> dict[str, Any]:
    tokens = ["<pad>", "</s>", "<unk>", "▁", *CHARACTERS]
    tokenizer = T5Tokenizer(vocab=[(token, -1.0) for token in tokens], extra_ids=0)
    config = T5Config(vocab_size=len(tokens), d_model=width, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return {f"text_encoder{suffix}": T5EncoderModel(config), f"tokenizer{suffix}": tokenizer}


def ball(colour: str, across: float, height: int, width: int) -> Image.Image:
    image = Image.new("RGB", (width, height), "white")
    x, y, radius = across * width, height / 2, height / 4
    ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
    return image
