"""Starting a run, and refusing one that cannot end well while that still costs nothing."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from examples.common import hub
from examples.common.base_model import components_of, find_weights, read_index
from examples.common.checkpoints import check_base_model, check_room_for_checkpoints, checkpoint_steps, find_checkpoint
from examples.common.family import Family
from examples.common.folder import claim, require_folder
from examples.common.loop import start_processes
from examples.common.messages import InputError, explained, writing_to
from examples.common.provenance import digest_weights
from examples.common.result import check_room_for_result
from examples.common.samples import count_steps


@contextmanager
def start_run(args: Namespace) -> Iterator[Accelerator]:
    """Within this, the output folder is this run's alone, and a disk that fails it ends it with one line."""
    require_folder(args.output_dir)
    accelerator = start_processes(args)
    with writing_to(args.output_dir), ExitStack() as stack:
        on_first_process(accelerator, args, lambda: stack.enter_context(claim(args.output_dir)))
        yield accelerator


def preflight(
    args: Namespace, family: type[Family], samples: int, accelerator: Accelerator, replaced: tuple[str, ...] = ()
) -> tuple[Path | None, int]:
    """The checkpoint to resume from, if any, and the steps done. `replaced` are components that come from elsewhere."""
    checkpoint, steps_done = find_checkpoint(args)
    _, steps = count_steps(args, samples, accelerator.num_processes)
    if steps_done > steps:
        raise InputError(f"{checkpoint} lies beyond this run's last step, {steps}. Raise --max_train_steps.")

    def check() -> None:
        components, saves = components_of(read_index(args)), checkpoint_steps(args, steps_done, steps)
        check_room_for_result(args, components)
        check_room_for_checkpoints(args.output_dir, saves)
        for name in ["logs"] * (args.report_to == "tensorboard") + ["validation"] * bool(args.validation_prompt):
            require_folder(args.output_dir / name)
        if args.push_to_hub:
            hub.check_login(args)
        weights = find_weights(args, components, [*replaced, *(family.left_out if args.rank else ())])
        if checkpoint or saves:
            with explained(f"Cannot read {args.pretrained_model_name_or_path}"):
                used = weights.keys() - family.left_out.keys()
                args.base_digests = {name: digest_weights(weights[name]) for name in sorted(used)}
        if checkpoint:
            check_base_model(args, checkpoint)
        if args.push_to_hub:
            args.hub_model_id = hub.open_repository(args)

    on_first_process(accelerator, args, check)
    return checkpoint, steps_done


def on_first_process(accelerator: Accelerator, args: Namespace, action: Callable[[], object]) -> None:
    """The others wait for it, and stop with it if it refuses."""
    refusal = None
    if accelerator.is_main_process:
        try:
            with writing_to(args.output_dir):
                action()
        except InputError as error:
            refusal = error
    if (message := broadcast_object_list([refusal and str(refusal)])[0]) is not None:
        raise refusal or InputError(message)
