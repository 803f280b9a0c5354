"""Train a LoRA for CogVideoX 2b, 5b or 1.5 on captioned video files. See README.md, or run with --help."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # The examples are not installed with the library.

from examples.cogvideox_lora.captions import read_captions, read_dataset
from examples.cogvideox_lora.cogvideox import CogVideoX
from examples.cogvideox_lora.videos import FRAME_GROUP, ClipReader, write_video
from examples.common.family import Family, choose_family
from examples.common.flags import PRODIGY_SWITCHES, bounded, common_parser, count, ignore, parse, path, whole
from examples.common.loop import History, train
from examples.common.messages import InputError, run_script, say
from examples.common.preflight import preflight, start_run
from examples.common.samples import Sample


def main(argv: Sequence[str] | None = None) -> History:
    args = parse_flags(argv)
    with start_run(args) as accelerator:
        if args.dataset_name:
            captions = read_dataset(args)
        else:
            captions = read_captions(args.instance_data_root, args.caption_column, args.video_column)
        samples = [Sample(video, f"{args.id_token.strip()} {caption}".strip()) for video, caption in captions]
        reader = ClipReader((sample.path for sample in samples), args)
        family_class = choose_family(args, {"CogVideoXPipeline": CogVideoX})
        resume = preflight(args, family_class, len(samples), accelerator)

        family = family_class(args, accelerator.device)
        if args.enable_tiling:
            family.pipe.vae.enable_tiling()
        if args.enable_slicing:
            family.pipe.vae.enable_slicing()
        return train(family, [samples], reader, validate, resume, accelerator)


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = common_parser("Train a LoRA for CogVideoX 2b, 5b or 1.5 on captioned video files.")
    parser.set_defaults(output_dir="cogvideox-lora", rank=128, lora_alpha=128, adam_beta2=0.95, adam_weight_decay=1e-4)
    parser.set_defaults(**dict.fromkeys(PRODIGY_SWITCHES, False))  # As a command written for diffusers expects.
    side = bounded(int, lambda n: n > 0 and n % 16 == 0, "a multiple of 16")
    frames = bounded(int, lambda n: n > 0 and n % FRAME_GROUP == 1, "8k + 1, such as 41 or 49")

    add = parser.add_argument_group("CogVideoX").add_argument
    add("--instance_data_root", type=path, help="has prompts.txt and videos.txt, or metadata.csv")
    add("--caption_column", help="the file or column of captions; None: prompts.txt, or text, caption or prompt")
    add("--video_column", help="the file or column of video paths; None: videos.txt, or video or file_name")
    add("--id_token", default="", help="put before every caption, with a space")
    add("--height", type=side, default=480, help="in pixels")
    add("--width", type=side, default=720, help="in pixels")
    add("--fps", type=count, default=8, help="the rate at which clips are sampled and validation clips play")
    add("--max_num_frames", type=frames, default=49, help="longer clips are cut to this")
    add("--skip_frames_start", type=whole, default=0, help="frames of each file to leave out")
    add("--skip_frames_end", type=whole, default=0, help="frames of each file to leave out")
    add(
        "--video_reshape_mode",
        choices=("center", "random", "none"),
        default="center",
        help="where to crop a clip of another shape; none stretches it",
    )
    add("--enable_tiling", action="store_true", help="the VAE works tile by tile, to save memory")
    add(
        "--enable_slicing",
        action="store_true",
        help="decode validation clips one by one, as training clips are encoded",
    )
    add("--validation_prompt_separator", default=":::", help="splits --validation_prompt into several")
    add("--num_validation_videos", type=count, default=1, help="clips a prompt")

    args = parse(parser, argv)
    if not (args.dataset_name or args.instance_data_root):
        parser.error("one of --instance_data_root and --dataset_name is required")
    if args.dataset_name and args.instance_data_root:
        say("--dataset_name lists the videos and captions. --instance_data_root only says where its paths start.")
    if not args.validation_prompt:
        validation_flags = "validation_prompt_separator", "num_validation_videos", "num_inference_steps"
        ignore(args, "without --validation_prompt", *validation_flags)
    if not args.validation_prompt_separator:
        raise InputError("--validation_prompt_separator is empty.")
    # Decoding and encoding a clip is slow, so latents are always cached. There is no CLIP to train.
    args.cache_latents, args.train_text_encoder = True, False
    args.center_crop = args.video_reshape_mode != "random"
    return args


def validate(family: Family, folder: Path) -> None:
    args = family.args
    prompts = filter(None, map(str.strip, args.validation_prompt.split(args.validation_prompt_separator)))
    generator = torch.Generator().manual_seed(args.seed)
    clips = (clip for prompt in prompts for clip in family.generate(prompt, generator))
    for number, clip in enumerate(clips):
        write_video(folder / f"{number}.mp4", clip, args.fps)


if __name__ == "__main__":
    run_script(main)
