"""One update of the weights: accumulation, loss scaling, the check for NaN, clipping and the optimizer's step."""

import random
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from diffusers.optimization import get_scheduler

from examples.common.family import Batch, Family
from examples.common.optimizers import PRODIGY_ESTIMATES, make_optimizer
from examples.common.samples import Order
from examples.common.weights import trained_parameters


class Updater:
    def __init__(self, family: Family, order: Order, accelerator: Accelerator) -> None:
        args = self.args = family.args
        self.accelerator = accelerator
        self.parameters = trained_parameters(family.trained)
        self.loss_of = accelerator.prepare_model(family)
        self.scaler = torch.amp.GradScaler(family.device.type, enabled=args.mixed_precision == "fp16")
        self.optimizer = make_optimizer(family, order.places_per_step if args.scale_lr else 1)
        self.schedule = get_scheduler(
            args.lr_scheduler,
            self.optimizer,
            num_warmup_steps=args.lr_warmup_steps,
            num_training_steps=order.steps,
            num_cycles=args.lr_num_cycles,
        )

    def update(self, step: int, batches: list[Batch]) -> dict[str, float]:
        """Take step number `step`, counted from 1."""
        while True:
            loss = self.accumulate(step, batches)
            self.scaler.unscale_(self.optimizer)
            norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None])
            if loss.isfinite() and norm.isfinite():
                break
            if not loss.isfinite() or self.scaler.get_scale() <= 1:
                raise FloatingPointError(self.describe_failure(step, loss, batches))
            # Loss scaling overflows now and then by design. Repeating the step loses no data, and tells an
            # overflow from a real NaN, which is still there when the scale is down to 1.
            self.scaler.update(self.scaler.get_scale() / 2)
            self.optimizer.zero_grad()

        torch.nn.utils.clip_grads_with_norm_(self.parameters.values(), self.args.max_grad_norm, norm)
        for group, factor in zip(self.optimizer.param_groups, self.schedule.lr_lambdas, strict=True):
            group["lr"] = group["initial_lr"] * factor(step - 1)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return {"loss": loss.item(), "grad_norm": norm.item(), "lr": self.optimizer.param_groups[0]["lr"]}

    def accumulate(self, step: int, batches: list[Batch]) -> torch.Tensor:
        """Leave the step's gradients in the parameters and return its loss, both the same in every process."""
        # Seeded anew each step, so noise and dropout depend on nothing that came before.
        torch.manual_seed(random.Random(f"{self.args.seed} {step} {self.accelerator.process_index}").getrandbits(63))
        losses = []
        for batch in batches:
            with nullcontext() if batch is batches[-1] else self.accelerator.no_sync(self.loss_of):
                loss = self.loss_of(batch) / len(batches)
                self.scaler.scale(loss).backward()
            losses.append(loss.detach())
        return self.accelerator.reduce(torch.stack(losses).sum(), "mean")

    def describe_failure(self, step: int, loss: torch.Tensor, batches: list[Batch]) -> str:
        bad = [name for name, p in self.parameters.items() if p.grad is not None and not p.grad.norm().isfinite()]
        gradients = f", and the gradient of {bad[0]} is not finite ({len(bad)} parameters in all)" if bad else ""
        files = ", ".join(dict.fromkeys(str(sample.path) for batch in batches for sample in batch.samples))
        return f"Step {step}: the loss is {loss.item():.4g}{gradients}. The step was not taken. It read {files}."

    def state_dict(self) -> dict[str, Any]:
        state = {"moments": self.optimizer.state_dict()["state"], "scaler": self.scaler.state_dict()}
        if self.args.optimizer == "prodigy":
            state["estimates"] = {name: self.optimizer.param_groups[0][name] for name in PRODIGY_ESTIMATES}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Learning rates and betas stay as the flags give them, so that a resumed run can change them.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["moments"]})
        for group in self.optimizer.param_groups:
            group.update(state.get("estimates", {}))
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
