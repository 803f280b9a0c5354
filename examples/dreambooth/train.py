"""Teach SD 1.x, SD 2.x, SDXL, SD3 or Flux a subject from a few images. See README.md, or run with --help."""

import sys
import uuid
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import AutoencoderKL
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # The examples are not installed with the library.

from examples.common.base_model import require_if_path, source
from examples.common.family import Family, choose_family
from examples.common.folder import require_folder
from examples.common.loop import History, train
from examples.common.messages import InputError, explained, run_script, writing_to
from examples.common.preflight import preflight, start_run
from examples.common.samples import Sample
from examples.dreambooth.families import FAMILIES
from examples.dreambooth.flags import apply_family, parse_flags
from examples.dreambooth.images import find_dataset_images, find_images, read_image


def main(argv: Sequence[str] | None = None, rank: int | None = None) -> History:
    args = parse_flags(argv, rank)
    with start_run(args) as accelerator:
        groups = [find_instance_images(args)]
        missing, samples = 0, len(groups[0])
        if args.with_prior_preservation:
            groups.append(find_class_images(args))
            missing, samples = args.num_class_images - len(groups[1]), max(samples, args.num_class_images)
        if missing:
            require_folder(args.class_data_dir)
        family_class = choose_family(args, FAMILIES)
        apply_family(args, family_class)
        replacements = {"vae": load_vae(args)} if args.pretrained_vae_model_name_or_path else {}
        resume = preflight(args, family_class, samples, accelerator, tuple(replacements))

        family = family_class(args, accelerator.device, **replacements)
        if missing:
            with writing_to(args.class_data_dir):
                generate_class_images(family, missing, accelerator)
            groups[1] = find_class_images(args)
        return train(family, groups, partial(read_image, args.resolution), validate, resume, accelerator)


def load_vae(args: Namespace) -> AutoencoderKL:
    name = args.pretrained_vae_model_name_or_path
    with explained(f"Cannot load --pretrained_vae_model_name_or_path {name}"):
        require_if_path(name)
        vae = AutoencoderKL.from_pretrained(name, cache_dir=args.cache_dir)
    with suppress(OSError):  # The model need not have a VAE of its own.
        own = AutoencoderKL.load_config(args.pretrained_model_name_or_path, subfolder="vae", **source(args))
        if (channels := vae.config.latent_channels) != (needed := own.get("latent_channels", 4)):
            raise InputError(f"The VAE {name} has {channels} latent channels, and this model needs {needed}.")
    return vae


def find_instance_images(args: Namespace) -> list[Sample]:
    if args.dataset_name:
        return find_dataset_images(args)
    if not (samples := find_images(args.instance_data_dir, args.instance_prompt)):
        raise InputError(f"{args.instance_data_dir} holds no images. Folders inside it are not searched.")
    return samples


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
    own, size = numbers[accelerator.process_index :: accelerator.num_processes], args.sample_batch_size
    for start in tqdm(range(0, len(own), size), "Generating class images"):
        batch = own[start : start + size]
        generators = [torch.Generator().manual_seed(args.seed + number) for number in batch]
        for number, image in zip(batch, family.generate_many(args.class_prompt, generators), strict=True):
            hidden = args.class_data_dir / f".{uuid.uuid4().hex}.png"  # Other runs may share the folder.
            try:
                image.save(hidden)
                if not paths[number].exists():
                    hidden.replace(paths[number])
            finally:
                hidden.unlink(missing_ok=True)
    accelerator.wait_for_everyone()


def validate(family: Family, folder: Path) -> None:
    args = family.args
    generator = torch.Generator().manual_seed(args.seed)
    for number in range(args.num_validation_images):
        family.generate(args.validation_prompt, generator).save(folder / f"{number}.png")


if __name__ == "__main__":
    run_script(main)
