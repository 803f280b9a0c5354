"""AdamW, Adam and Prodigy, as the flags set them up."""

from typing import Any

import torch

from examples.common.family import Family
from examples.common.weights import trained_parameters

# Prodigy keeps its estimate of the step size beside its settings, and not with its moments.
PRODIGY_ESTIMATES = ("d", "d_max", "d_numerator", "k")


def make_optimizer(family: Family, lr_factor: int) -> torch.optim.Optimizer:
    args = family.args
    groups = [
        {
            "params": list(trained_parameters(model).values()),
            "lr": lr_factor * (args.learning_rate if model is family.denoiser else args.text_encoder_lr),
        }
        for model in family.trained.values()
    ]
    options: dict[str, Any] = {
        "lr": groups[0]["lr"],
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "weight_decay": args.adam_weight_decay,
    }
    if args.optimizer == "prodigy":
        from prodigyopt import Prodigy

        return Prodigy(
            groups,
            beta3=args.prodigy_beta3,
            decouple=args.prodigy_decouple,
            use_bias_correction=args.prodigy_use_bias_correction,
            safeguard_warmup=args.prodigy_safeguard_warmup,
            **options,
        )
    if args.use_8bit_adam:
        from bitsandbytes.optim import Adam8bit, AdamW8bit

        return (Adam8bit if args.optimizer == "adam" else AdamW8bit)(groups, **options)
    kind = torch.optim.Adam if args.optimizer == "adam" else torch.optim.AdamW
    return kind(groups, fused=family.device.type == "cuda", **options)
