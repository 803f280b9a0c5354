"""The flags of both scripts, under the names that diffusers' own scripts use."""

import importlib.util
import math
import os
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from examples.common.messages import InputError, say

SCHEDULES = ("constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial")


def bounded(kind: type, accepts: Callable[[float], bool], wanted: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (math.isfinite(value := kind(text)) and accepts(value)):
            raise ArgumentTypeError(f"must be {wanted}, not {text}")
        return value

    return number


count = bounded(int, lambda n: n >= 1, "1 or more")
whole = bounded(int, lambda n: n >= 0, "0 or more")
positive = bounded(float, lambda x: x > 0, "more than 0")
amount = bounded(float, lambda x: x >= 0, "0 or more")
fraction = bounded(float, lambda x: 0 <= x < 1, "at least 0 and less than 1")


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def path(text: str) -> Path:
    # A shell leaves the tilde of --flag=~/folder as it is.
    return Path(text).expanduser()


def common_parser(description: str | None) -> ArgumentParser:
    parser = ArgumentParser(description=description, allow_abbrev=False, formatter_class=ArgumentDefaultsHelpFormatter)
    launched = os.environ.get  # `accelerate launch` hands two of its own flags on through the environment.

    add = parser.add_argument_group("model").add_argument
    add("--pretrained_model_name_or_path", required=True, help="a pipeline folder, or its name on the Hub")
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--variant", help="which weight files to read, such as fp16")
    add("--attention", choices=("attnproc", "stock"), default="attnproc", help="whose attention the denoiser uses")
    add("--enable_xformers_memory_efficient_attention", action="store_true", help="accepted, and ignored")
    add(
        "--mixed_precision",
        choices=("no", "fp16", "bf16"),
        default=launched("ACCELERATE_MIXED_PRECISION", "no"),
        help="the type of activations and frozen weights; trained weights stay float32",
    )
    add("--allow_tf32", action="store_true", help="faster, less exact float32 matrix products")
    add("--gradient_checkpointing", action="store_true", help="recompute activations to save memory")

    add = parser.add_argument_group("LoRA").add_argument
    add("--rank", type=count, help="train an adapter of this rank")
    add("--lora_alpha", type=positive, help="the adapter is scaled by alpha / rank; None: the rank")
    add("--lora_dropout", type=fraction, default=0.0, help="dropout on the adapter's input")
    add("--lora_layers", type=names, help="ends of layer names, with commas between; None: attention projections")

    add = parser.add_argument_group("steps").add_argument
    add("--seed", type=whole, default=0, help="decides the order of the data, crops, noise and the adapter's start")
    add("--train_batch_size", type=count, default=4, help="samples a process and forward pass")
    add(
        "--gradient_accumulation_steps",
        type=count,
        default=launched("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", 1),
        help="forward passes a step",
    )
    add("--num_train_epochs", type=count, default=1, help="the length of the run in passes over the data")
    add("--max_train_steps", type=count, help="the length of the run in steps")
    add("--random_flip", action="store_true", help="mirror half of the samples")
    add("--dataloader_num_workers", type=whole, default=0, help="threads that decode files ahead of their step")

    add = parser.add_argument_group("optimizer").add_argument
    add("--learning_rate", type=positive, help="None: 1e-4 for LoRA, 5e-6 for a full fine-tune")
    add("--scale_lr", action="store_true", help="multiply learning rates by the samples in a step")
    add("--lr_scheduler", choices=SCHEDULES, default="constant", help="how the learning rate changes")
    add("--lr_warmup_steps", type=whole, default=500, help="for every schedule but constant")
    add("--lr_num_cycles", type=count, default=1, help="for cosine_with_restarts")
    add("--use_8bit_adam", action="store_true", help="keep Adam's moments in 8 bits, with bitsandbytes")
    add("--adam_beta1", type=fraction, default=0.9, help="decay of the first moment")
    add("--adam_beta2", type=fraction, default=0.999, help="decay of the second moment")
    add("--adam_weight_decay", type=amount, default=1e-2, help="decoupled weight decay")
    add("--adam_epsilon", type=positive, default=1e-8, help="added to the denominator")
    add("--max_grad_norm", type=positive, default=1.0, help="gradients are clipped to this norm")

    add = parser.add_argument_group("output").add_argument
    add("--output_dir", type=path, help="for the result, checkpoints, validation and logs")
    add("--checkpointing_steps", type=count, default=500, help="steps between checkpoints")
    add("--checkpoints_total_limit", type=count, help="how many checkpoints to keep; None: all")
    add("--resume_from_checkpoint", help="latest, checkpoint-N, or a checkpoint's path")
    add("--report_to", choices=("tensorboard", "wandb", "none"), default="tensorboard", help="where the curves go")
    add("--validation_prompt", help="generate from this prompt now and then, and at the end")
    add("--validation_epochs", type=count, default=50, help="epochs between validations")
    add("--validation_steps", type=count, help="steps between validations")
    add("--num_inference_steps", type=count, default=25, help="denoising steps of whatever the run generates")
    return parser


def parse(parser: ArgumentParser, argv: Sequence[str] | None) -> Namespace:
    """The flags, and in `given` the names of those that the user typed."""
    args = parser.parse_args(argv)
    # argparse fills in no default where the namespace already has the name.
    typed = parser.parse_args(argv, Namespace(**dict.fromkeys(vars(args))))
    args.given = {name for name, value in vars(typed).items() if value is not None}

    if args.rank is None:
        refuse(args, "without --rank", "lora_alpha", "lora_dropout", "lora_layers")
    if args.max_train_steps:
        refuse(args, "with --max_train_steps", "num_train_epochs")
    if args.lr_scheduler == "constant" and args.lr_warmup_steps:
        refuse(args, "with --lr_scheduler constant; constant_with_warmup has a warm-up", "lr_warmup_steps")
    if args.lr_scheduler != "cosine_with_restarts":
        refuse(args, "without --lr_scheduler cosine_with_restarts", "lr_num_cycles")
    if not args.validation_prompt:
        refuse(args, "without --validation_prompt", "validation_epochs", "validation_steps")
    if args.validation_steps:
        refuse(args, "with --validation_steps", "validation_epochs")

    if args.mixed_precision == "fp8":
        raise InputError("--mixed_precision fp8 is not supported. Choose no, fp16 or bf16.")
    if args.output_dir.is_file():
        raise InputError(f"--output_dir {args.output_dir} is a file.")
    if args.use_8bit_adam:
        require_package("bitsandbytes", "--use_8bit_adam")
    if args.report_to != "none":
        require_package(args.report_to, f"--report_to {args.report_to}")
    if args.enable_xformers_memory_efficient_attention:
        say(f"--enable_xformers_memory_efficient_attention is ignored: this run uses --attention {args.attention}.")

    args.lora_alpha = args.lora_alpha or args.rank
    args.learning_rate = args.learning_rate or (1e-4 if args.rank else 5e-6)
    return args


def refuse(args: Namespace, circumstance: str, *flags: str) -> None:
    """Stop if the user typed one of these flags, which would do nothing."""
    for flag in flags:
        if flag in args.given:
            raise InputError(f"--{flag} has no effect {circumstance}.")


def require_package(package: str, flag: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise InputError(f"{flag} needs a package that is not installed: pip install {package}")
