"""The arguments that no signature foretells: caches, histories, packed sequences and a pipeline's own masks."""

import math
from typing import Any

import torch
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache
from diffusers.models.transformers.transformer_sana_wm_refiner import SanaWMRefinerKVCache
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

from attnproc.cli.model_inputs import PROMPT_TOKENS
from benchmarks.denoisers.arguments import Arguments, blank, places, prompt_mask

IMAGE = 4096  # the tokens of 1024 x 1024 pixels, in most models
NEGATIVE_PROMPT_TOKENS = 8  # where a pipeline pads to the longer of its two prompts


def ranges(*sizes: int) -> list[torch.Tensor]:
    return [torch.arange(size) for size in sizes]


def two_prompts() -> torch.Tensor:
    return torch.arange(PROMPT_TOKENS) < torch.tensor([[NEGATIVE_PROMPT_TOKENS], [PROMPT_TOKENS]])


def and_image(mask: torch.Tensor) -> torch.Tensor:
    return torch.cat([mask, mask.new_ones(len(mask), IMAGE)], 1)


def second_prompt(tokens: int) -> Arguments:
    """Hunyuan's glyph encoder reads quoted text only, and the prompt has none."""
    return {"encoder_hidden_states_2": blank(1, tokens, 1472), "encoder_attention_mask_2": places(1, tokens)}


def history(latent: tuple[int, ...], positions: tuple[int, ...], **frames: int) -> Arguments:
    """Earlier frames, under the names that Helios and FramePack give them, each with its positions."""
    batch, channels, _, height, width = latent
    latents = {name: blank(batch, channels, count, height, width) for name, count in frames.items()}
    return latents | {f"indices_{name}": places(*positions, count) for name, count in frames.items()}


def packed(text: int, **others: int) -> Arguments:
    """MiniMax's one sequence: the prompt, and then the other modalities."""
    counts = {"text": text} | others
    total = sum(counts.values())
    spans = torch.arange(total).split(list(counts.values()))
    indices = {f"{name}_indices": span for name, span in zip(counts, spans, strict=True)}
    return indices | {"timestep_indices": places(total), "token_tags": places(total), "position_ids": places(total, 3)}


def cosmos3(model: Any) -> Arguments:
    grid = (48, 23, 40)
    tokens = math.prod(grid)
    vision = PROMPT_TOKENS + torch.arange(tokens)
    return {
        "input_ids": places(PROMPT_TOKENS),
        "text_indexes": torch.arange(PROMPT_TOKENS),
        "position_ids": places(3, PROMPT_TOKENS + tokens),
        "und_len": PROMPT_TOKENS,
        "sequence_length": PROMPT_TOKENS + tokens,
        "vision_tokens": [blank(1, 48, 48, 45, 80)],
        "vision_token_shapes": [grid],
        "vision_sequence_indexes": vision,
        "vision_mse_loss_indexes": vision,
        "vision_timesteps": blank(tokens),
        "vision_noisy_frame_indexes": [torch.arange(grid[0])],
    }


def ideogram(model: Any) -> Arguments:
    """The prompt is padded on the left, and the padding is a segment of its own."""
    tokens = 2048 + 4 * IMAGE
    return {
        "encoder_hidden_states": blank(1, tokens, model.config.llm_features_dim),
        "position_ids": places(1, tokens, 3),
        "segment_ids": (torch.arange(tokens) >= 2048 - PROMPT_TOKENS).long()[None],
        "indicator": places(1, tokens),
    }


def omnigen(model: Any) -> Arguments:
    """The prompt and a time token are causal, and the image sees everything."""
    tokens = PROMPT_TOKENS + 1 + IMAGE
    mask = torch.ones(2, tokens, tokens).tril()
    mask[:, -IMAGE:] = 1
    return {
        "input_ids": places(2, PROMPT_TOKENS),
        "input_img_latents": [],
        "input_image_sizes": {},
        "attention_mask": mask,
        "position_ids": places(2, tokens),
    }


def qwen_image_21(model: Any) -> Arguments:
    """The first step fills the cache of the prompt's keys, so it is made here, and recorded as well."""
    arguments = {
        "hidden_states": blank(1, IMAGE, 64),
        "encoder_hidden_states": blank(1, PROMPT_TOKENS, 4096),
        "timestep": blank(1),
        "img_shapes": [[(1, 64, 64)]],
        "img_mask": torch.arange(PROMPT_TOKENS + IMAGE // 4)[None] >= PROMPT_TOKENS,
        "kv_cache": QwenImage21KVCache(model.config.num_layers),
    }
    model(**arguments, kv_cache_mode="extract")
    return arguments | {"kv_cache_mode": "cached"}


def kandinsky_s2v(model: Any) -> Arguments:
    """A chunk of 32 latent frames at 512 x 512, with five seconds of speech and the frames before at three scales."""
    frames = model.config.frame_buckets[::-1]
    return {
        "audio_hidden_states": blank(1, 125, 3584),
        "reference_hidden_states": blank(1, 1, 64, 64, 16),
        "memory_hidden_states": [blank(1, count, 64, 64, 16) for count in frames],
        "visual_rope_pos": ranges(32, 32, 32),
        "reference_rope_pos": ranges(1, 32, 32),
        "memory_rope_pos": [
            ranges(count // scale, 32 // scale, 32 // scale) for count, scale in zip(frames, (4, 2, 1), strict=True)
        ],
        "text_rope_pos": torch.arange(PROMPT_TOKENS),
        "audio_rope_pos": places(125),
    }


def anyflow_far(model: Any) -> Arguments:
    """The second chunk. Only its cross-attention calls SDPA."""
    cache = dict.fromkeys(("full_cache", "compressed_cache"), blank(2, 1, 40, 9 * 1560, 128))
    return dict.fromkeys(("timestep", "r_timestep"), blank(1, 3)) | {
        "chunk_partition": [1, 3],
        "kv_cache": [cache] * model.config.num_layers,
        "kv_cache_flag": {"num_cached_chunks": 1, "is_cache_step": False},
    }


def prior(model: Any) -> Arguments:
    # A buffer, which has no values on the meta device.
    model.causal_attention_mask = torch.full(model.causal_attention_mask.shape, -10_000.0).triu(1)
    return {
        "proj_embedding": blank(2, 768),
        "encoder_hidden_states": blank(2, 77, 768),
        "attention_mask": prompt_mask(2, 77, torch.bool),
    }


def protein(model: Any) -> Arguments:
    """A chain of 256 residues, with no conditions."""
    return {
        "bb_ca": blank(1, 256, 3),
        "local_latents": blank(1, 256, model.config.latent_dim),
        "bb_ca_time": blank(1),
        "local_latents_time": blank(1),
        "padding_mask": torch.ones(1, 256, dtype=torch.bool),
        "token_type": places(1, 256),
        "conditioning": {"is_in_context_conditioning": places(1, 256), "supports_local_latent": places(1, 256) + 1},
    }


def sana_refiner(model: Any) -> Arguments:
    """Three frames, which also see a sink frame and the seven before them. As in LTX-2, the mask hides nothing."""

    def rotary(frames: int) -> Any:
        return model.build_rotary_emb_for_absolute_positions(1, [*range(frames)], 22, 40, torch.device("cpu"), 16.0)

    cache = SanaWMRefinerKVCache(model.config.num_layers)
    cache.sink_pe = rotary(1)
    for layer in cache.layer_caches:
        layer.store_sink(*[blank(1, 880, 4096)] * 2)
        layer.store_history(*[blank(1, 7 * 880, 4096)] * 2)
    return {
        "timestep": blank(1, 3 * 880),
        "video_rotary_emb": rotary(3),
        "encoder_attention_mask": places(1, 1024) + 1,
        "kv_cache": cache,
        "kv_cache_mode": "inject",
    }


def wan_animate_2(model: Any) -> Arguments:
    """The pass over the reference video. The steps that follow attend to it by FlexAttention."""
    grid = (21, 50, 40)
    return {
        "hidden_states": [blank(16, 21, 100, 80)],
        "condition_latents": [blank(20, 21, 100, 80)],
        "encoder_hidden_states": [blank(PROMPT_TOKENS, 4096)],
        "encoder_hidden_states_image": blank(1, 257, 1280),
        "kv_cache": WanAnimate2KVCache(model.config.num_layers),
        "kv_cache_mode": "extract",
        "seq_len": math.prod(grid),
        "offset_grid_sizes": torch.tensor([grid]),
    }
