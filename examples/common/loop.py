"""The training loop of both scripts."""

import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

import psutil
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from tqdm import tqdm

from examples.common import hub
from examples.common.checkpoints import checkpoint_steps, load_checkpoint, recorded, save_checkpoint
from examples.common.family import Family
from examples.common.feed import feed
from examples.common.folder import unused
from examples.common.messages import InputError, explained, say
from examples.common.provenance import describe_run, name_differences
from examples.common.result import write_result
from examples.common.samples import Order, Reader, Sample
from examples.common.space import check_free_space
from examples.common.unsupported import refuse_launcher
from examples.common.updates import Updater
from examples.common.weights import make_trainable

History = list[dict[str, float]]


def start_processes(args: Namespace) -> Accelerator:
    refuse_launcher()
    accelerator = Accelerator(
        mixed_precision="no",  # Family and Updater see to it, in the same way on every device.
        cpu=not torch.accelerator.is_available(),  # Otherwise CPU processes would each train alone.
        log_with=None if args.report_to == "none" else args.report_to,
        project_dir=args.output_dir,
        kwargs_handlers=[
            # SDXL never reads its first text encoder's last layer.
            DistributedDataParallelKwargs(find_unused_parameters=args.train_text_encoder, broadcast_buffers=False),
            # The other processes wait while the first one generates validation clips.
            InitProcessGroupKwargs(backend=None, timeout=timedelta(hours=2)),
        ],
    )
    torch.backends.cuda.matmul.allow_tf32 = args.allow_tf32
    return accelerator


def train(
    family: Family,
    groups: Sequence[Sequence[Sample]],
    read: Reader,
    validate: Callable[[Family, Path], None],
    resume: tuple[Path | None, int],
    accelerator: Accelerator,
) -> History:
    """Train to the end, save the result, and return each step's figures."""
    args = family.args
    checkpoint, steps_done = resume
    order = Order(groups, args, accelerator.process_index, accelerator.num_processes)
    if steps_done > order.steps:
        raise InputError(f"{checkpoint} lies beyond this run's last step, {order.steps}. Raise --max_train_steps.")
    args.output_dir.mkdir(parents=True, exist_ok=True)
    make_trainable(family)
    if args.attention == "attnproc":
        import attnproc

        say(str(attnproc.patch(family.denoiser)))
    updater = Updater(family, order, accelerator)
    saves, run = checkpoint_steps(args, steps_done, order.steps), {}
    if accelerator.is_main_process:
        check_free_space(family, len(saves))
        if checkpoint or saves:
            run = describe_run(family, groups, accelerator.num_processes)
    if checkpoint:
        load_checkpoint(family, updater, checkpoint)
        say(f"Resuming from {checkpoint}.")
        name_differences(checkpoint, recorded(checkpoint, "run"), run)
    size = sum(parameter.numel() for parameter in updater.parameters.values())
    say(f"{type(family).__name__}: {size:,} trained weights, {order.steps} steps, {order.steps_per_epoch} an epoch.")
    with explained(f"Cannot start --report_to {args.report_to}"):
        accelerator.init_trackers("logs")

    history: History = []
    validation_steps = args.validation_steps or args.validation_epochs * order.steps_per_epoch
    steps = feed(family, read, order, steps_done)
    bar = tqdm(total=order.steps, initial=steps_done, unit="step", disable=not accelerator.is_main_process)
    started = time.perf_counter()
    for step, batches in enumerate(steps, steps_done + 1):
        figures = updater.update(step, batches)
        figures |= {"seconds": time.perf_counter() - started, "peak_gib": peak_gib(family.device, history)}
        if not history:
            say(f"Attention: {describe_attention(args)}.")
        history.append(figures)
        accelerator.log(figures, step=step)
        bar.set_postfix_str("loss {loss:.4f}, {seconds:.3f} s a step, peak {peak_gib:.2f} GiB".format(**figures), False)
        bar.update()

        if accelerator.is_main_process:
            if step in saves:
                save_checkpoint(family, updater, step, run)
            if step % validation_steps == 0 and step < order.steps:
                run_validation(family, validate, step)
        started = time.perf_counter()
    bar.close()

    if accelerator.is_main_process:
        card = hub.model_card(family) if args.push_to_hub else None
        names = write_result(family, card)
        say(f"Saved the result in {args.output_dir}.")
        run_validation(family, validate, order.steps)  # After saving: running out of memory here loses nothing.
    accelerator.wait_for_everyone()
    accelerator.end_training()
    if accelerator.is_main_process and card:
        hub.upload(args, names, card)
    return history


def run_validation(family: Family, validate: Callable[[Family, Path], None], step: int) -> None:
    if family.args.validation_prompt:
        folder = unused(family.args.output_dir / "validation" / f"step-{step}")
        folder.mkdir(parents=True)
        with family.generating():
            validate(family, folder)
        if family.args.report_to == "wandb":
            import wandb

            paths = sorted(map(str, folder.iterdir()))
            media = [wandb.Video(path, format="mp4") if path.endswith(".mp4") else wandb.Image(path) for path in paths]
            wandb.log({"validation": media}, step=step)


def peak_gib(device: torch.device, history: History) -> float:
    """The most that tensors have taken on a GPU. Elsewhere, the most that the process has held after a step."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return max([psutil.Process().memory_info().rss / 2**30, *(last["peak_gib"] for last in history[-1:])])


def describe_attention(args: Namespace) -> str:
    if args.attention == "stock":
        return "stock"
    from attnproc.dispatch import backends_used

    return f"attnproc, backend {' and '.join(sorted(backends_used())) or 'none'}"
