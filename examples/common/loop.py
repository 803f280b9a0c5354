"""The training loop of both scripts."""

import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

import psutil
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, InitProcessGroupKwargs
from tqdm import tqdm

from examples.common.checkpoints import atomically, load_checkpoint, save_checkpoint
from examples.common.family import Family
from examples.common.feed import feed
from examples.common.messages import InputError, say
from examples.common.samples import Order, Reader, Sample
from examples.common.updates import Updater
from examples.common.weights import make_trainable, save_result

History = list[dict[str, float]]


def start_processes(args: Namespace) -> Accelerator:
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
    if accelerator.distributed_type in (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM):
        raise InputError(f"{accelerator.distributed_type.value} is not supported. Launch with plain data parallelism.")
    torch.backends.cuda.matmul.allow_tf32 = args.allow_tf32
    args.output_dir.mkdir(parents=True, exist_ok=True)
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
    make_trainable(family)
    if args.attention == "attnproc":
        import attnproc

        say(str(attnproc.patch(family.denoiser)))
    updater = Updater(family, order, accelerator)
    if checkpoint:
        load_checkpoint(family, updater, checkpoint)
        say(f"Resuming from {checkpoint}.")
    size = sum(parameter.numel() for parameter in updater.parameters.values())
    say(f"{type(family).__name__}: {size:,} trained weights, {order.steps} steps, {order.steps_per_epoch} an epoch.")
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
            if step % args.checkpointing_steps == 0:
                save_checkpoint(family, updater, step)
            if step % validation_steps == 0 and step < order.steps:
                run_validation(family, validate, step)
        started = time.perf_counter()
    bar.close()

    if accelerator.is_main_process:
        with atomically(args.output_dir) as scratch:
            save_result(family, scratch)
        say(f"Saved the result in {args.output_dir}.")
        run_validation(family, validate, order.steps)  # After saving: running out of memory here loses nothing.
    accelerator.wait_for_everyone()
    accelerator.end_training()
    return history


def run_validation(family: Family, validate: Callable[[Family, Path], None], step: int) -> None:
    if family.args.validation_prompt:
        folder = family.args.output_dir / "validation" / f"step-{step}"
        folder.mkdir(parents=True, exist_ok=True)
        with family.generating():
            validate(family, folder)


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
