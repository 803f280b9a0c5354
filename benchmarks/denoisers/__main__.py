"""Record the attention calls of every diffusers denoiser, and time each distinct kind beside default SDPA."""

import argparse
import sys
from pathlib import Path

import torch

from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.common import UsageError, one_line, positive
from benchmarks.denoisers import kinds, timing

# Each holds a context on the card, and one call's tensors.
MOST_PROCESSES = 16


def record(args: argparse.Namespace) -> int:
    from benchmarks.denoisers import recording  # Timing must work with a diffusers that lacks these models.

    return recording.record(_chosen(recording.exported_denoisers(), args.only), args.file)


def time(args: argparse.Namespace) -> int:
    try:
        calls = kinds.read_calls(args.calls)
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{args.calls} is not a file of recorded calls ({one_line(error)})") from error
    if args.file.resolve() == args.calls.resolve():
        raise UsageError("FILE would replace CALLS: name another")
    chosen = _chosen(sorted({name for models in calls.values() for name in models}), args.only)
    if not torch.cuda.is_available():
        raise UsageError("torch sees no GPU")
    calls = {kind: models for kind, models in calls.items() if not models.keys().isdisjoint(chosen)}
    return timing.time_all(calls, Stopwatch(torch.device("cuda", 0), args.seconds), args.processes, args.file)


def _chosen(names: list[str], beginnings: list[str]) -> list[str]:
    for beginning in beginnings:
        if not any(name.startswith(beginning) for name in names):
            raise UsageError(f"no denoiser's name begins with {beginning!r}; choose from {', '.join(names)}")
    return [name for name in names if name.startswith(tuple(beginnings))]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.denoisers", description=__doc__)
    commands = parser.add_subparsers(required=True)
    recorder = commands.add_parser("record", help="write the distinct kinds; needs no GPU and no weights")
    recorder.set_defaults(run=record)
    timer = commands.add_parser("time", help="time the forward pass of each kind in CALLS")
    timer.set_defaults(run=time)
    timer.add_argument("calls", type=Path, metavar="CALLS", help="a file that record wrote")
    timer.add_argument("--seconds", type=positive(float), default=0.006, help="what each side gets in each round")
    processes = min(MOST_PROCESSES, timing.usable_cores())
    timer.add_argument("--processes", type=positive(int), default=processes, help="how many compile at once")
    for command in recorder, timer:
        command.add_argument("file", type=Path, metavar="FILE", help="replaced if it exists")
        command.add_argument(
            "--only", nargs="+", default=[""], metavar="NAME", help="classes, or how their names begin"
        )
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except (UsageError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
