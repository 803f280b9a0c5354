"""Whether the disk has room for what a run will save, asked before the first step."""

import shutil

from examples.common.family import Family
from examples.common.messages import InputError, say
from examples.common.weights import trained_parameters

FLOAT32 = 4


def check_free_space(family: Family, checkpoints: int) -> None:
    args = family.args
    trained = sum(parameter.numel() for parameter in trained_parameters(family.trained).values())
    whole = sum(parameter.numel() for model in family.models().values() for parameter in model.parameters())
    result = FLOAT32 * (trained if args.rank else whole)
    # Bytes a weight. Adam has two moments, and Prodigy two more tensors.
    state = 2 if args.use_8bit_adam else FLOAT32 * (4 if args.optimizer == "prodigy" else 2)
    if args.checkpoints_total_limit:
        checkpoints = min(checkpoints, args.checkpoints_total_limit + 1)  # The oldest goes once the newest is whole.
    total = result + checkpoints * trained * (FLOAT32 + state)

    disk = shutil.disk_usage(args.output_dir)
    if not disk.total:  # A mounted bucket has no size.
        return
    free = f"the disk of {args.output_dir} has {disk.free / 1e6:,.2f} MB free"
    if disk.free < result:
        raise InputError(f"No space for the result: it takes {result / 1e6:,.2f} MB, and {free}.")
    if disk.free < total:  # Not certain to fail: checkpoints may replace earlier ones.
        say(f"The result and checkpoints take about {total / 1e6:,.2f} MB, and {free}. See --checkpoints_total_limit.")
