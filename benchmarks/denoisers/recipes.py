"""How each denoiser's pipeline calls it by default, for one prompt of `PROMPT_TOKENS` tokens.

The batch is 2 where the pipeline joins the two sides of its guidance. Configs are the classes' defaults, which are not
always a released checkpoint's. Where a pipeline has no default size, or takes it from a checkpoint, the size is a usual
one. A model with a cache or a history is called as in the middle of a run.
"""

import torch
from diffusers.models.embeddings import get_2d_rotary_pos_embed_lumina

from attnproc.cli.model_inputs import PROMPT_TOKENS
from benchmarks.denoisers import special
from benchmarks.denoisers.arguments import Recipe, blank, places, prompt_mask
from benchmarks.denoisers.special import IMAGE, NEGATIVE_PROMPT_TOKENS

BOOL, LONG = torch.bool, torch.long

_FLUX = Recipe((1, IMAGE, 64), 512)
_WAN = Recipe((1, 16, 21, 60, 104), 512)
_COGVIDEOX = Recipe((2, 13, 16, 60, 90), 226)
_HELIOS, _FRAMEPACK = (1, 16, 9, 48, 80), (1, 16, 9, 90, 160)
_GRID = {"img_shapes": [(1, 64, 64)]}

RECIPES = {
    "AceStepTransformer1DModel": Recipe(
        (2, 1500, 64),
        more={
            "timestep_r": blank(2),
            "encoder_hidden_states": blank(2, PROMPT_TOKENS, 2048),
            "context_latents": blank(2, 1500, 128),
        },
    ),
    "AllegroTransformer3DModel": Recipe((2, 4, 22, 90, 160), 512, LONG),
    "AnyFlowFARTransformer3DModel": Recipe((1, 3, 16, 60, 104), 512, more=special.anyflow_far),
    "AnyFlowTransformer3DModel": Recipe(
        (1, 21, 16, 60, 104), 512, more=dict.fromkeys(("timestep", "r_timestep"), blank(1, 21))
    ),
    "AudioLDM2UNet2DConditionModel": Recipe((2, 4, 256, 16), 8),
    "AuraFlowTransformer2DModel": Recipe((2, 4, 128, 128), 256, config={"pos_embed_max_size": 9216}),
    "BriaFibo2Transformer2DModel": Recipe(
        (1, 32, 128, 128), more={"encoder_hidden_states": blank(1, 6, PROMPT_TOKENS, 7680)}
    ),
    "BriaFiboTransformer2DModel": Recipe(
        (2, IMAGE, 64),
        more={
            "text_encoder_layers": [blank(2, PROMPT_TOKENS, 2048)] * 57,
            "joint_attention_kwargs": {"attention_mask": special.and_image(special.two_prompts())[:, None, None]},
        },
    ),
    "BriaTransformer2DModel": Recipe((2, IMAGE, 64), 128),
    # The pipeline's mask has the model's dtype, so SDPA adds its ones and zeros to the scores.
    "ChromaTransformer2DModel": Recipe(
        (1, IMAGE, 64), 512, more={"attention_mask": special.and_image(prompt_mask(1, 512, torch.bfloat16))}
    ),
    "ChronoEditTransformer3DModel": _WAN,
    "CogVideoXTransformer3DModel": _COGVIDEOX,
    "CogView3PlusTransformer2DModel": Recipe((2, 16, 128, 128), 224),
    "CogView4Transformer2DModel": Recipe((1, 16, 128, 128), 48),  # padded to a multiple of 16
    "ConsisIDTransformer3DModel": _COGVIDEOX,
    "Cosmos3OmniTransformer": Recipe((1,), more=special.cosmos3),
    # The padding mask is one more input channel, and resizing it needs torchvision.
    "CosmosTransformer3DModel": Recipe((1, 16, 16, 88, 160), 512, config={"concat_padding_mask": False}),
    "DiTTransformer2DModel": Recipe((2, 4, 32, 32), more={"class_labels": places(2)}),
    "DreamLiteUNetModel": Recipe((2, 4, 128, 256), mask=LONG),
    "EasyAnimateTransformer3DModel": Recipe(
        (2, 16, 13, 64, 64), 256, config={"in_channels": 16, "out_channels": 16, "patch_size": 2}
    ),
    "ErnieImageTransformer2DModel": Recipe(
        (2, 128, 64, 64), more={"text_bth": blank(2, PROMPT_TOKENS, 2560), "text_lens": special.two_prompts().sum(1)}
    ),
    "Flux2Transformer2DModel": Recipe((1, IMAGE, 128), 512),
    "Flux3Transformer2DModel": Recipe((1, IMAGE, 128), 80),
    "FluxTransformer2DModel": _FLUX,
    "GlmImageTransformer2DModel": Recipe(
        (1, 16, 128, 128), more={"prior_token_id": places(1, IMAGE), "prior_token_drop": places(1, IMAGE).bool()}
    ),
    "HeliosTransformer3DModel": Recipe(
        _HELIOS,
        512,
        more=special.history(_HELIOS, (1,), latents_history_short=2, latents_history_mid=2, latents_history_long=16)
        | {"indices_hidden_states": places(1, 9)},
    ),
    # Routing to experts reads activations, and touches no attention.
    "HiDreamImageTransformer2DModel": Recipe(
        (2, 16, 128, 128),
        config={"patch_size": 2, "in_channels": 16, "caption_channels": [4096, 4096], "llama_layers": [0] * 48}
        | {"axes_dims_rope": (64, 32, 32), "num_routed_experts": 0},
        more={
            "encoder_hidden_states_t5": blank(2, 128, 4096),
            "encoder_hidden_states_llama3": blank(1, 2, 128, 4096),
            "pooled_embeds": blank(2, 2048),
        },
    ),
    "HunyuanDiT2DModel": Recipe(
        (2, 4, 128, 128),
        77,
        config={"in_channels": 4, "patch_size": 2, "sample_size": 128, "hidden_size": 1408},
        more={
            "text_embedding_mask": prompt_mask(2, 77),
            "encoder_hidden_states_t5": blank(2, 256, 2048),
            "text_embedding_mask_t5": prompt_mask(2, 256),
            "image_meta_size": blank(2, 6),
            "style": places(2),
        },
    ),
    "HunyuanImageTransformer2DModel": Recipe(
        (1, 64, 64, 64), 1000, LONG, {"text_embed_2_dim": 1472}, special.second_prompt(128)
    ),
    # One layer of 54, because each makes its own mask of 2.6 GB.
    "HunyuanVideo15Transformer3DModel": Recipe(
        (1, 65, 31, 30, 53),
        1000,
        LONG,
        {"num_layers": 1},
        special.second_prompt(256) | {"image_embeds": torch.zeros(1, 729, 1152).bfloat16()},
    ),
    "HunyuanVideoFramepackTransformer3DModel": Recipe(
        _FRAMEPACK,
        256,
        LONG,
        {"has_image_proj": True, "has_clean_x_embedder": True},
        special.history(_FRAMEPACK, (), latents_clean=2, latents_history_2x=2, latents_history_4x=16)
        | {"image_embeds": blank(1, 729, 1152), "indices_latents": places(9)},
    ),
    "HunyuanVideoTransformer3DModel": Recipe((1, 16, 33, 90, 160), 256, LONG),
    "I2VGenXLUNet": Recipe(
        (2, 4, 16, 88, 160),
        77,
        more={"fps": blank(2), "image_latents": blank(2, 4, 16, 88, 160), "image_embeddings": blank(2, 1, 1024)},
    ),
    "Ideogram4Transformer2DModel": Recipe((1, 2048 + 4 * IMAGE, 128), more=special.ideogram),
    "JoyImageEditPlusTransformer3DModel": Recipe(
        (2, 2 * IMAGE, 16, 1, 2, 2),
        more={"encoder_hidden_states_mask": special.two_prompts(), "shape_list": [[(1, 64, 64)] * 2] * 2},
    ),
    "JoyImageEditTransformer3DModel": Recipe((1, 2, 16, 1, 128, 128)),
    "Kandinsky3UNet": Recipe((2, 4, 128, 128), 128, LONG),
    "Kandinsky5Transformer3DModel": Recipe(
        (1, 31, 64, 96, 4),
        more={"visual_rope_pos": special.ranges(31, 32, 48), "text_rope_pos": torch.arange(PROMPT_TOKENS)},
    ),
    "Kandinsky6Transformer3DModel": Recipe((1, 31, 64, 96, 33), more={"audio_hidden_states": blank(1, 218, 20)}),
    "KandinskyS2VTransformer3DModel": Recipe((1, 32, 64, 64, 16), more=special.kandinsky_s2v),
    "Krea2Transformer2DModel": Recipe(
        (1, IMAGE, 64),
        512,
        BOOL,
        more={"encoder_hidden_states": blank(1, 512, 12, 2560), "position_ids": places(512 + IMAGE, 3)},
    ),
    # The connectors fill the padding with learned registers, so the masks hide nothing.
    "LTX2VideoTransformer3DModel": Recipe(
        (2, 16 * 16 * 24, 128),
        1024,
        more={"num_frames": 16, "height": 16, "width": 24, "audio_num_frames": 126}
        | {"audio_hidden_states": blank(2, 126, 128), "audio_encoder_hidden_states": blank(2, 1024, 3840)}
        | dict.fromkeys(("encoder_attention_mask", "audio_encoder_attention_mask"), places(2, 1024) + 1),
    ),
    "LTXVideoTransformer3DModel": Recipe(
        (2, 21 * 16 * 22, 128), 128, BOOL, more={"num_frames": 21, "height": 16, "width": 22}
    ),
    "LatteTransformer3DModel": Recipe(
        (2, 4, 16, 64, 64),
        120,
        config={
            "in_channels": 4,
            "out_channels": 8,
            "patch_size": 2,
            "caption_channels": 4096,
            "cross_attention_dim": 1152,
        }
        | {"attention_head_dim": 72, "norm_type": "ada_norm_single", "num_embeds_ada_norm": 1000},
    ),
    "LongCatAudioDiTTransformer": Recipe(
        (1, 117, 64), mask=BOOL, more={"attention_mask": torch.ones(1, 117, dtype=BOOL)}
    ),
    "LongCatImageTransformer2DModel": _FLUX,
    "Lumina2Transformer2DModel": Recipe((1, 16, 128, 128), 256, LONG),
    "LuminaNextDiT2DModel": Recipe(
        (2, 4, 128, 128),
        mask=LONG,
        config={"num_kv_heads": 8},
        more=lambda model: {
            "image_rotary_emb": get_2d_rotary_pos_embed_lumina(72, 384, 384),
            "cross_attention_kwargs": {},
        },
    ),
    "MiniMaxH3ImageTransformer2DModel": Recipe(
        (1, IMAGE, 96), more=special.packed(PROMPT_TOKENS, image=IMAGE) | {"pdd_step_index": 0}
    ),
    "MiniMaxH3Transformer3DModel": Recipe(
        (1, 37 * 24 * 42, 96),
        more=special.packed(PROMPT_TOKENS, audio=414, video=37 * 24 * 42) | {"audio_hidden_states": blank(1, 414, 32)},
    ),
    "MiniMaxMusic3Transformer1DModel": Recipe((1, 128, 689), more={"encoder_hidden_states": blank(1, 689, 2048)}),
    "MochiTransformer3DModel": Recipe((2, 12, 4, 60, 106), 256, BOOL),
    "MotifVideoTransformer3DModel": Recipe((1, 33, 31, 92, 160), 512, LONG),
    "NucleusMoEImageTransformer2DModel": Recipe((1, IMAGE, 64), config={"moe_enabled": False}, more=_GRID),
    "OmniGenTransformer2DModel": Recipe(
        (2, 4, 128, 128),
        config={"rope_scaling": dict.fromkeys(("short_factor", "long_factor"), [1.0] * 48)},
        more=special.omnigen,
    ),
    "OvisImageTransformer2DModel": Recipe((1, IMAGE, 64), 256),
    "PAN2Transformer3DModel": Recipe((1, 97, 79, 44, 78)),
    "PRXTransformer2DModel": Recipe((2, 16, 64, 64), 256, more={"attention_mask": prompt_mask(2, 256, BOOL)}),
    "PixArtTransformer2DModel": Recipe((2, 4, 128, 128), 300, LONG, {"use_additional_conditions": False}),
    "PriorTransformer": Recipe((2, 768), more=special.prior),
    "QwenImage21Transformer2DModel": Recipe((1, IMAGE, 64), more=special.qwen_image_21),
    "QwenImageTransformer2DModel": Recipe((1, IMAGE, 64), more=_GRID),
    # Each further feature needs annotations of the molecule, and touches no attention.
    "RFD4ProteinaTransformer": Recipe(
        (1,),
        config={
            "feats_seq": ("xt_bb_ca",),
            "feats_pair_repr": ("xt_bb_ca_pair_dists",),
            "feats_cond_seq": ("time_emb_bb_ca",),
        },
        more=special.protein,
    ),
    "SD3Transformer2DModel": Recipe((2, 16, 128, 128), 333),
    "SanaTransformer2DModel": Recipe((2, 32, 32, 32), 300, LONG),
    "SanaVideoTransformer3DModel": Recipe((2, 16, 21, 60, 104), 300, LONG),
    "SanaWMLTX2RefinerTransformer3DModel": Recipe((1, 3 * 22 * 40, 128), 1024, more=special.sana_refiner),
    "SanaWMTransformer3DModel": Recipe(
        (2, 128, 21, 22, 40),
        300,
        LONG,
        more={
            "timestep": blank(2, 1, 21),
            "encoder_hidden_states": blank(2, 1, 300, 2304),
            "camera_conditions": blank(2, 21, 20),
            "chunk_plucker": blank(2, 48, 21, 22, 40),
        },
    ),
    "SkyReelsV2Transformer3DModel": Recipe((1, 16, 25, 68, 120), 512),
    "StableAudio3DiTModel": Recipe((1, 256, 108), 257, BOOL, more={"global_hidden_states": blank(1, 768)}),
    "StableAudioDiTModel": Recipe(
        (2, 64, 1024), 130, more={"global_hidden_states": blank(2, 1, 1536), "timestep": blank(1)}
    ),
    # As the prior, whose sizes the default config has.
    "StableCascadeUNet": Recipe(
        (2, 16, 24, 24),
        config={"clip_text_in_channels": 1280, "clip_image_in_channels": 768},
        more={"clip_text_pooled": blank(2, 1, 1280), "clip_text": blank(2, 77, 1280), "clip_img": blank(2, 1, 768)},
    ),
    "T5FilmDecoder": Recipe(
        (1,),
        more={
            "encodings_and_masks": [(blank(1, tokens, 768), prompt_mask(1, tokens)) for tokens in (2048, 256)],
            "decoder_input_tokens": blank(1, 256, 128),
            "decoder_noise_time": blank(1),
        },
    ),
    # As VQ-Diffusion, the one pipeline that has it as its denoiser.
    "Transformer2DModel": Recipe(
        (2, 1024),
        77,
        config={
            "num_vector_embeds": 4097,
            "sample_size": 32,
            "cross_attention_dim": 512,
            "num_embeds_ada_norm": 100,
            "norm_type": "ada_norm",
        },
        more={"hidden_states": places(2, 1024), "timestep": places()},
    ),
    "UNet1DModel": Recipe((1, 2, 65536), config={"extra_in_channels": 64}),
    "UNet2DConditionModel": Recipe((2, 4, 64, 64), 77),
    "UNet2DModel": Recipe((1, 3, 64, 64)),
    "UNet3DConditionModel": Recipe((2, 4, 16, 32, 32), 77),
    "UNetMotionModel": Recipe((2, 4, 16, 64, 64), more={"encoder_hidden_states": blank(32, 77, 1280)}),
    "UNetSpatioTemporalConditionModel": Recipe((2, 25, 8, 72, 128), 1, more={"added_time_ids": blank(2, 3)}),
    "UVit2DModel": Recipe(
        (2,),
        more={"input_ids": places(2, 64, 64), "encoder_hidden_states": blank(2, 77, 768)}
        | {"pooled_text_emb": blank(2, 768), "micro_conds": blank(2, 5)},
    ),
    "UniDiffuserModel": Recipe(
        (1,),
        config={"in_channels": 4, "out_channels": 4, "patch_size": 2, "sample_size": 64},
        more={
            "latent_image_embeds": blank(1, 4, 64, 64),
            "image_embeds": blank(1, 1, 512),
            "prompt_embeds": blank(1, 77, 768),
        }
        | {"timestep_img": 0, "timestep_text": 0},
    ),
    "WanAnimate2Transformer3DModel": Recipe((1,), more=special.wan_animate_2),
    "WanAnimateTransformer3DModel": Recipe(
        (1, 36, 21, 90, 160),
        512,
        config={"added_kv_proj_dim": 5120},
        more={
            "encoder_hidden_states_image": blank(1, 257, 1280),
            "pose_hidden_states": blank(1, 16, 20, 90, 160),
            "face_pixel_values": blank(1, 3, 77, 512, 512),
        },
    ),
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": Recipe(_WAN.latent, 512, more={"control_hidden_states": blank(1, 96, 21, 60, 104)}),
    "ZImageTransformer2DModel": Recipe(
        (2,),
        more={
            "x": [blank(16, 1, 128, 128)] * 2,
            "cap_feats": [blank(PROMPT_TOKENS, 2560), blank(NEGATIVE_PROMPT_TOKENS, 2560)],
        },
    ),
}
