"""train.py, with a LoRA of rank 4 unless --rank says otherwise. See README.md, or run with --help."""

import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # The examples are not installed with the library.

from examples.common.loop import History
from examples.common.messages import run_script
from examples.dreambooth import train


def main(argv: Sequence[str] | None = None) -> History:
    return train.main(argv, rank=4)


if __name__ == "__main__":
    run_script(main)
