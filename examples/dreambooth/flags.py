"""DreamBooth's own flags, and which of them apply to which family."""

from argparse import Namespace
from collections.abc import Sequence

from examples.common.family import Family
from examples.common.flags import amount, bounded, common_parser, count, parse, path, positive, refuse
from examples.common.messages import InputError
from examples.dreambooth.families import FAMILIES
from examples.dreambooth.families.flow import Flow


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = common_parser("Teach SD 1.x, SD 2.x, SDXL, SD3 or Flux a subject from a few images.")
    parser.set_defaults(output_dir="dreambooth-model")

    add = parser.add_argument_group("DreamBooth").add_argument
    add("--instance_data_dir", type=path, required=True, help="a folder of images of the subject")
    add("--instance_prompt", help="the caption of every image that has no .txt file beside it")
    add("--resolution", type=count, help="the side of the square crops; None: 1024 for SDXL, otherwise 512")
    add("--center_crop", action="store_true", help="crop from the middle, not at random")
    add("--cache_latents", action="store_true", help="encode each image once, and take the VAE off the device")
    add("--pretrained_vae_model_name_or_path", help="a VAE to use in place of the model's")
    add("--train_text_encoder", action="store_true", help="train the CLIP encoders too")
    add("--text_encoder_lr", type=positive, help="None: the learning rate")
    add("--num_validation_images", type=count, default=4, help="pictures a validation")

    add = parser.add_argument_group("prior preservation").add_argument
    add("--with_prior_preservation", action="store_true", help="pair each image with one of the subject's class")
    add("--class_data_dir", type=path, help="a folder of class images")
    add("--class_prompt", help="their caption")
    add("--num_class_images", type=count, default=100, help="how many to use; missing ones are generated")
    add("--prior_loss_weight", type=amount, default=1.0, help="the weight of their loss")

    add = parser.add_argument_group("SD and SDXL").add_argument
    add("--snr_gamma", type=positive, help="weight the loss by min-SNR; 5 is usual")
    add("--offset_noise", action="store_true", help="add a random offset to each channel's noise")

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
    if not args.with_prior_preservation:
        class_flags = "class_data_dir", "class_prompt", "num_class_images", "prior_loss_weight"
        refuse(args, "without --with_prior_preservation", *class_flags)
    elif args.class_data_dir is None or args.class_prompt is None:
        raise InputError("--with_prior_preservation needs --class_data_dir and --class_prompt.")
    elif args.class_data_dir.resolve() == args.instance_data_dir.resolve():
        raise InputError("--class_data_dir must be another folder than --instance_data_dir.")
    if not args.train_text_encoder:
        refuse(args, "without --train_text_encoder", "text_encoder_lr")
    if not args.validation_prompt:
        refuse(args, "without --validation_prompt", "num_validation_images")
        if not args.with_prior_preservation:
            refuse(args, "without --validation_prompt or --with_prior_preservation", "num_inference_steps")
    args.text_encoder_lr = args.text_encoder_lr or args.learning_rate
    return args


def apply_family(args: Namespace, family: type[Family]) -> None:
    """Fill in the family's defaults, and refuse the flags of the others."""
    foreign = {flag for other in FAMILIES.values() for flag in other.defaults} - family.defaults.keys()
    refuse(args, f"on {family.__name__}", *sorted(foreign))
    vars(args).update({flag: value for flag, value in family.defaults.items() if flag not in args.given})
    if args.weighting_scheme != "logit_normal":
        refuse(args, "without --weighting_scheme logit_normal", "logit_mean", "logit_std")
    multiple = 16 if issubclass(family, Flow) else 8
    if args.resolution % multiple:
        raise InputError(f"--resolution must be a multiple of {multiple} for {family.__name__}, not {args.resolution}.")
