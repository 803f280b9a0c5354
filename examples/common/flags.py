"""The flags of both scripts, under the names that diffusers' own scripts use."""

import importlib.util
import math
import os
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from examples.common.messages import InputError, say
from examples.common.unsupported import refuse_flags

SCHEDULES = ("constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial")
PRODIGY_SWITCHES = {
    "prodigy_decouple": "decay weights as AdamW does",
    "prodigy_use_bias_correction": "correct the moments as Adam does",
    "prodigy_safeguard_warmup": "keep a warm-up from inflating the step size",
}
# tokenizers and safetensors get these, and take neither a prompt nor a path that is not Unicode.
UNICODE_FLAGS = (
    "instance_prompt",
    "class_prompt",
    "validation_prompt",
    "id_token",
    "output_dir",
    "resume_from_checkpoint",
)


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


def numbers(text: str) -> list[int]:
    if not all(map(str.isdecimal, names(text))):
        raise ArgumentTypeError("takes numbers, with commas between. Names of layers go in --lora_layers")
    return sorted({int(name) for name in names(text)})


def truth(text: str) -> bool:
    if text.lower() not in ("true", "1", "false", "0"):
        raise ArgumentTypeError(f"must be True or False, not {text}")
    return text.lower() in ("true", "1")


def path(text: str) -> Path:
    # A shell leaves the tilde of --flag=~/folder as it is.
    return Path(text).expanduser()


def folder_or_name(text: str) -> str:
    return os.path.expanduser(text)


def common_parser(description: str | None) -> ArgumentParser:
    parser = ArgumentParser(description=description, allow_abbrev=False, formatter_class=ArgumentDefaultsHelpFormatter)
    launched = os.environ.get  # `accelerate launch` hands two of its own flags on through the environment.

    add = parser.add_argument_group("model").add_argument
    add("--pretrained_model_name_or_path", type=folder_or_name, required=True, help="a folder, or a name on the Hub")
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--variant", help="which weight files to read, such as fp16")
    add("--cache_dir", type=path, help="where downloaded models and data sets are kept")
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
    add("--lora_blocks", type=numbers, help="adapt only these of a transformer's transformer_blocks, such as 0,1,2")
    add("--use_dora", action="store_true", help="learn each adapted layer's magnitudes too")
    add("--upcast_before_saving", action="store_true", help="accepted, and always so")

    add = parser.add_argument_group("data set").add_argument
    add("--dataset_name", type=folder_or_name, help="what the datasets library reads in place of the data folder")
    add("--dataset_config_name", help="which of its configurations")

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
    add("--optimizer", type=str.lower, choices=("adamw", "adam", "prodigy"), default="adamw", help="in any letter case")
    add("--learning_rate", type=positive, help="None: 1 for Prodigy, else 1e-4 for LoRA and 5e-6 for a full fine-tune")
    add("--scale_lr", action="store_true", help="multiply learning rates by the samples in a step")
    add("--lr_scheduler", choices=SCHEDULES, default="constant", help="how the learning rate changes")
    add("--lr_warmup_steps", type=whole, default=500, help="for every schedule but constant")
    add("--lr_num_cycles", type=count, default=1, help="for cosine_with_restarts")
    add("--use_8bit_adam", action="store_true", help="keep Adam's moments in 8 bits, with bitsandbytes")
    add("--adam_beta1", type=fraction, default=0.9, help="decay of the first moment")
    add("--adam_beta2", type=fraction, default=0.999, help="decay of the second moment")
    add("--adam_weight_decay", type=amount, default=1e-2, help="decoupled in AdamW, added to the gradient in Adam")
    add("--adam_epsilon", type=positive, default=1e-8, help="added to the denominator")
    add("--max_grad_norm", type=positive, default=1.0, help="gradients are clipped to this norm")
    add("--set_grads_to_none", action="store_true", help="accepted, and always so")
    add("--prodigy_beta3", type=fraction, help="decay of the step size's estimate; None: the root of --adam_beta2")
    for flag, meaning in PRODIGY_SWITCHES.items():
        add(f"--{flag}", type=truth, nargs="?", const=True, default=True, metavar="True|False", help=meaning)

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

    add = parser.add_argument_group("Hub").add_argument
    add("--push_to_hub", action="store_true", help="upload the result and a model card")
    add("--hub_model_id", help="the repository; None: the name of --output_dir")
    add("--hub_token", help="None: that of `hf auth login` or HF_TOKEN, which stay out of the list of processes")
    return parser


def parse(parser: ArgumentParser, argv: Sequence[str] | None) -> Namespace:
    """The flags, all of their names in `flag_names`, and in `given` the names of those that the user typed."""
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        # Without their values, one of which may be a token behind a misspelt flag.
        flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        refuse_flags(flags)
        parser.error(f"unrecognized arguments: {' '.join(flags or unknown)}")
    # argparse fills in no default where the namespace already has the name.
    typed = parser.parse_args(argv, Namespace(**dict.fromkeys(vars(args))))
    args.flag_names = list(vars(typed))
    args.given = {name for name, value in vars(typed).items() if value is not None}
    args.base_digests, args.output_kohya_format = {}, getattr(args, "output_kohya_format", False)
    if args.hub_token:  # wandb stores the command line.
        hidden = {args.hub_token: "***", f"--hub_token={args.hub_token}": "--hub_token=***"}
        sys.argv[1:] = [hidden.get(word, word) for word in sys.argv[1:]]

    for flag in UNICODE_FLAGS:
        try:
            str(getattr(args, flag, "")).encode()
        except UnicodeEncodeError as error:
            raise InputError(f"--{flag} is not UTF-8 text: {error.object!a}.") from None
    if args.rank is None:
        lora_flags = "lora_alpha", "lora_dropout", "lora_layers", "lora_blocks", "use_dora", "output_kohya_format"
        refuse(args, "without --rank, and the whole model would be trained", *lora_flags)
    if args.mixed_precision == "fp8":
        raise InputError("--mixed_precision fp8 is not supported. Choose no, fp16 or bf16.")
    notice_idle_flags(args)

    prodigy = args.optimizer == "prodigy"
    args.use_8bit_adam = args.use_8bit_adam and not prodigy
    args.lora_alpha = args.lora_alpha or args.rank
    args.learning_rate = args.learning_rate or (1.0 if prodigy else 1e-4 if args.rank else 5e-6)
    if prodigy and args.learning_rate <= 0.1:
        say(f"Prodigy finds its own step size, and --learning_rate {args.learning_rate} scales that down. 1 is usual.")

    if prodigy:
        require_package("prodigyopt", "--optimizer prodigy")
    if args.use_8bit_adam:
        require_package("bitsandbytes", "--use_8bit_adam")
    if args.dataset_name:
        require_package("datasets", "--dataset_name")
    if args.report_to != "none":
        require_package(args.report_to, f"--report_to {args.report_to}")
    return args


def notice_idle_flags(args: Namespace) -> None:
    ignore(args, f"with --attention {args.attention}", "enable_xformers_memory_efficient_attention")
    ignore(args, "because gradients are always freed", "set_grads_to_none")
    ignore(args, "because trained weights are always saved in float32", "upcast_before_saving")
    if args.max_train_steps:
        ignore(args, "with --max_train_steps", "num_train_epochs")
    if args.lr_scheduler == "constant" and args.lr_warmup_steps:
        ignore(args, "with --lr_scheduler constant; constant_with_warmup has a warm-up", "lr_warmup_steps")
    if args.lr_scheduler != "cosine_with_restarts":
        ignore(args, "without --lr_scheduler cosine_with_restarts", "lr_num_cycles")
    if args.optimizer == "prodigy":
        ignore(args, "with --optimizer prodigy", "use_8bit_adam")
    else:
        ignore(args, "without --optimizer prodigy", "prodigy_beta3", *PRODIGY_SWITCHES)
    if not args.validation_prompt:
        ignore(args, "without --validation_prompt", "validation_epochs", "validation_steps")
    elif args.validation_steps:
        ignore(args, "with --validation_steps", "validation_epochs")
    if not args.dataset_name:
        ignore(args, "without --dataset_name", "dataset_config_name")
    if not args.push_to_hub:
        ignore(args, "without --push_to_hub", "hub_model_id", "hub_token")


def ignore(args: Namespace, circumstance: str, *flags: str) -> None:
    """Say so if the user typed one of these flags, which merely do nothing."""
    for flag in flags:
        if flag in args.given:
            say(f"--{flag} is ignored {circumstance}.")


def refuse(args: Namespace, circumstance: str, *flags: str) -> None:
    """Stop if the user typed one of these flags, without whose effect the run would train something else."""
    for flag in flags:
        if flag in args.given:
            raise InputError(f"--{flag} has no effect {circumstance}.")


def require_package(package: str, flag: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise InputError(f"{flag} needs a package that is not installed: pip install {package}")
