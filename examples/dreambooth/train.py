"""Teach SD 1.x, SD 2.x, SDXL, SD3 or Flux a subject from a few images. See README.md, or run with --help."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import AutoencoderKL
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # The examples are not installed with the library.

from examples.common.checkpoints import find_checkpoint
from examples.common.family import Family, choose_family
from examples.common.loop import History, start_processes, train
from examples.common.messages import InputError, run_script
from examples.common.samples import Sample
from examples.dreambooth.families import FAMILIES
from examples.dreambooth.flags import apply_family, parse_flags
from examples.dreambooth.images import find_images, read_image


def main(argv: Sequence[str] | None = None) -> History:
    args = parse_flags(argv)
    groups = [find_images(args.instance_data_dir, args.instance_prompt)]
    if not groups[0]:
        raise InputError(f"{args.instance_data_dir} holds no images. Folders inside it are not searched.")
    if args.with_prior_preservation:
        groups.append(find_class_images(args))
    resume = find_checkpoint(args)
    family_class = choose_family(args, FAMILIES)
    apply_family(args, family_class)

    accelerator = start_processes(args)
    vae = args.pretrained_vae_model_name_or_path
    family = family_class(args, accelerator.device, **({"vae": AutoencoderKL.from_pretrained(vae)} if vae else {}))
    if args.with_prior_preservation and len(groups[1]) < args.num_class_images:
        generate_class_images(family, args.num_class_images - len(groups[1]), accelerator)
        groups[1] = find_class_images(args)
    return train(family, groups, partial(read_image, args.resolution), validate, resume, accelerator)


def find_class_images(args: Namespace) -> list[Sample]:
    if not args.class_data_dir.exists():
        return []
    return find_images(args.class_data_dir, args.class_prompt, args.prior_loss_weight)[: args.num_class_images]


def generate_class_images(family: Family, missing: int, accelerator: Accelerator) -> None:
    """Share the missing images out among the processes. An image's number is its seed."""
    args = family.args
    args.class_data_dir.mkdir(parents=True, exist_ok=True)
    paths = {number: args.class_data_dir / f"class-{number:04}.png" for number in range(args.num_class_images)}
    numbers = [number for number, path in paths.items() if not path.exists()][:missing]
    accelerator.wait_for_everyone()  # Every process must have looked before any writes.
    for number in tqdm(numbers[accelerator.process_index :: accelerator.num_processes], "Generating class images"):
        image = family.generate(args.class_prompt, torch.Generator().manual_seed(args.seed + number))
        hidden = paths[number].with_name(f".{paths[number].name}")
        image.save(hidden)
        hidden.replace(paths[number])
    accelerator.wait_for_everyone()


def validate(family: Family, folder: Path) -> None:
    args = family.args
    generator = torch.Generator().manual_seed(args.seed)
    for number in range(args.num_validation_images):
        family.generate(args.validation_prompt, generator).save(folder / f"{number}.png")


if __name__ == "__main__":
    run_script(main)
