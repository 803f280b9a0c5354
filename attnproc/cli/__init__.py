"""The `attnproc` command. Each subcommand is a module with `add_arguments(parser)` and `run(args) -> exit status`."""

import argparse
import inspect
from collections.abc import Sequence

from attnproc.cli import bench, demo, doctor
from attnproc.cli.common import UsageError
from attnproc.ops.attention.serving import best_device
from attnproc_kernels.runtime import cards

COMMANDS = {"demo": demo, "doctor": doctor, "bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="attnproc", description="Try, check and measure attnproc on this machine.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = inspect.getdoc(module)
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        cards.emulated(best_device())  # Before any work, and before a check could take it for its own failure.
        return COMMANDS[args.command].run(args)
    except (UsageError, cards.CannotEmulate) as error:
        parser.exit(2, f"attnproc {args.command}: error: {error}\n")
    except KeyboardInterrupt:
        return 130
