"""Make a tiny model with random weights in FOLDER/model, and five clips in FOLDER/videos. Downloads nothing."""

import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import diffusers
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # The examples are not installed with the library.

from examples.cogvideox_lora.videos import write_video
from examples.common.tiny import COLOURS, ball, t5

VERSIONS: dict[str, dict[str, Any]] = {
    "2b": {},
    "5b": {"use_rotary_positional_embeddings": True},
    "1.5": {"use_rotary_positional_embeddings": True, "patch_size_t": 2, "patch_bias": False},
}
TINY = {"num_attention_heads": 2, "attention_head_dim": 16, "time_embed_dim": 16, "max_text_seq_length": 48}


def cogvideox(version: str = "5b", t5_width: int = 32, **transformer: Any) -> Any:
    return diffusers.CogVideoXPipeline(
        transformer=diffusers.CogVideoXTransformer3DModel(
            **TINY | VERSIONS[version] | transformer, num_layers=2, text_embed_dim=t5_width
        ),
        vae=diffusers.AutoencoderKLCogVideoX(block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=2),
        scheduler=diffusers.CogVideoXDDIMScheduler(
            prediction_type="v_prediction", rescale_betas_zero_snr=True, timestep_spacing="trailing", clip_sample=False
        ),
        **t5(t5_width),
    )


def make_videos(folder: Path, frames: int = 17, colours: tuple[str, ...] = COLOURS) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for colour in colours:
        write_video(folder / f"{colour}.mp4", [ball(colour, n / frames, 64, 112) for n in range(frames)], fps=8)
    (folder / "videos.txt").write_text("".join(f"{colour}.mp4\n" for colour in colours))
    (folder / "prompts.txt").write_text("".join(f"the {colour} ball rolls to the right\n" for colour in colours))


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--version", choices=VERSIONS, default="5b")
    args = parser.parse_args()
    if (args.folder / "model").exists() or (args.folder / "videos").exists():
        parser.error(f"{args.folder} already holds a model or videos")
    torch.manual_seed(0)
    cogvideox(args.version).save_pretrained(args.folder / "model")
    make_videos(args.folder / "videos")
