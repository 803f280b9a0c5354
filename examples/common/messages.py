"""What a run tells its user. Imports nothing heavy."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm


class InputError(ValueError):
    """A flag or a file that the user has to correct."""


def say(message: str) -> None:
    """Print above the progress bar, once however many processes there are."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(message)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f'{path} is not UTF-8 text. Save it as "UTF-8", or as "CSV UTF-8" in a spreadsheet.'
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def run_script(main: Callable[[], object]) -> None:
    """End with the message alone where a traceback would tell the user nothing more."""
    try:
        main()
    except (InputError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
