"""DreamBooth's own flags, and which of them apply to which family."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from examples.common.family import Family
from examples.common.flags import (
    amount,
    bounded,
    common_parser,
    count,
    folder_or_name,
    ignore,
    parse,
    path,
    positive,
    refuse,
)
from examples.common.messages import InputError
from examples.dreambooth.families import FAMILIES
from examples.dreambooth.families.flow import Flow

# With any other value than these, a flag of another family asks for a loss or a file that this one cannot give.
# The rest of those flags merely do nothing.
NEUTRAL = {
    "snr_gamma": None,
    "offset_noise": False,
    "weighting_scheme": "none",
    "precondition_outputs": 0,
    "output_kohya_format": False,
}


def parse_flags(argv: Sequence[str] | None, rank: int | None = None) -> Namespace:
    parser = common_parser("Teach SD 1.x, SD 2.x, SDXL, SD3 or Flux a subject from a few images.")
    parser.set_defaults(output_dir="dreambooth-model", rank=rank)

    add = parser.add_argument_group("DreamBooth").add_argument
    add("--instance_data_dir", type=path, help="a folder of images of the subject")
    add("--image_column", help="the column of --dataset_name with the images; None: image")
    add("--caption_column", help="its column of captions; None: --instance_prompt, or else text, caption or prompt")
    add("--instance_prompt", help="the caption of every image that has none of its own")
    add("--resolution", type=count, help="the side of the square crops; None: 1024 for SDXL, otherwise 512")
    add("--center_crop", action="store_true", help="crop from the middle, not at random")
    add("--cache_latents", action="store_true", help="encode each image once, and take the VAE off the device")
    add("--pretrained_vae_model_name_or_path", type=folder_or_name, help="a VAE to use in place of the model's")
    add("--train_text_encoder", action="store_true", help="train the CLIP encoders too")
    add("--text_encoder_lr", type=positive, help="None: the learning rate")
    add("--num_validation_images", type=count, default=4, help="pictures a validation")

    add = parser.add_argument_group("prior preservation").add_argument
    add("--with_prior_preservation", action="store_true", help="pair each image with one of the subject's class")
    add("--class_data_dir", type=path, help="a folder of class images")
    add("--class_prompt", help="their caption")
    add("--num_class_images", type=count, default=100, help="how many to use; missing ones are generated")
    add("--prior_loss_weight", type=amount, default=1.0, help="the weight of their loss")
    add("--sample_batch_size", type=count, default=1, help="how many to generate at once")

    add = parser.add_argument_group("SD and SDXL").add_argument
    add("--snr_gamma", type=positive, help="weight the loss by min-SNR; 5 is usual")
    add("--offset_noise", action="store_true", help="add a random offset to each channel's noise")
    add("--output_kohya_format", action="store_true", help="save an SDXL LoRA under Kohya's names too")

    add = parser.add_argument_group("SD3 and Flux").add_argument
    add(
        "--weighting_scheme",
        choices=("logit_normal", "mode", "sigma_sqrt", "cosmap", "none"),
        help="how noise levels are drawn or weighted; None: logit_normal for SD3, none for Flux",
    )
    add("--logit_mean", type=float, help="for logit_normal; None: 0")
    add("--logit_std", type=positive, help="for logit_normal; None: 1")
    add("--precondition_outputs", type=int, choices=(0, 1), help="weight by sigma squared; None: 1 for SD3, 0 for Flux")
    add(
        "--max_sequence_length",
        type=bounded(int, lambda n: 1 <= n <= 512, "from 1 to 512"),
        help="T5 tokens; None: 77 for SD3, 512 for Flux",
    )
    add("--guidance_scale", type=amount, help="what a Flux model with guidance_embeds is told in training; None: 3.5")

    args = parse(parser, argv)
    if args.dataset_name:
        ignore(args, "with --dataset_name", "instance_data_dir")
    elif args.instance_data_dir is None:
        parser.error("one of --instance_data_dir and --dataset_name is required")
    else:
        ignore(args, "without --dataset_name", "image_column", "caption_column")
    if not args.with_prior_preservation:
        class_flags = "class_data_dir", "class_prompt", "num_class_images", "prior_loss_weight", "sample_batch_size"
        ignore(args, "without --with_prior_preservation", *class_flags)
    elif args.class_data_dir is None or args.class_prompt is None:
        raise InputError("--with_prior_preservation needs --class_data_dir and --class_prompt.")
    elif args.class_data_dir.resolve() == Path(args.dataset_name or args.instance_data_dir).resolve():
        raise InputError("--class_data_dir must be another folder than --instance_data_dir or --dataset_name.")
    args.text_encoder_lr = args.text_encoder_lr or args.learning_rate
    if not args.train_text_encoder:
        ignore(args, "without --train_text_encoder", "text_encoder_lr")
    elif args.optimizer == "prodigy" and args.text_encoder_lr != args.learning_rate:
        raise InputError("--text_encoder_lr must equal --learning_rate, because Prodigy has one rate for all weights.")
    if args.use_dora:
        refuse(args, "on a DoRA, which diffusers cannot convert", "output_kohya_format")
    if not args.validation_prompt:
        ignore(args, "without --validation_prompt", "num_validation_images")
        if not args.with_prior_preservation:
            ignore(args, "without --validation_prompt or --with_prior_preservation", "num_inference_steps")
    return args


def apply_family(args: Namespace, family: type[Family]) -> None:
    """Fill in the family's defaults, and see to the flags of the others."""
    foreign = sorted({flag for other in FAMILIES.values() for flag in other.defaults} - family.defaults.keys())
    refuse(args, f"on {family.__name__}", *(f for f in foreign if f in NEUTRAL and getattr(args, f) != NEUTRAL[f]))
    ignore(args, f"on {family.__name__}", *foreign)
    vars(args).update({flag: value for flag, value in family.defaults.items() if flag not in args.given})
    if issubclass(family, Flow) and args.weighting_scheme != "logit_normal":
        ignore(args, "without --weighting_scheme logit_normal", "logit_mean", "logit_std")
    multiple = 16 if issubclass(family, Flow) else 8
    if args.resolution % multiple:
        raise InputError(f"--resolution must be a multiple of {multiple} for {family.__name__}, not {args.resolution}.")
