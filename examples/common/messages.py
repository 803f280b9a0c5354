"""What a run tells its user. Imports nothing heavy."""

import errno
import io
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
NO_ACCESS = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG}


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


@contextmanager
def explained(failure: str, secret: str | None = None) -> Iterator[None]:
    """Around a library's reading of what the user named. Each library has errors of its own for a bad name or file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = f"{error} {error.__cause__}" if str(error.__cause__ or "") not in str(error) else str(error)
        if secret:
            cause = cause.replace(secret, "***").replace(repr(secret)[1:-1], "***")
        message = f"{failure}: {' '.join(cause.split()) or type(error).__name__}"
        raise InputError(message) from (None if secret else error)


def disk_error(error: BaseException | None) -> OSError | None:
    """The refusal of the file system behind an error. torch wraps it, and safetensors and tokenizers only quote it."""
    while error is not None and not isinstance(error, InputError):
        if isinstance(error, OSError) and error.errno in NO_ROOM | NO_ACCESS:
            return error
        if (quoted := re.search(r"\(os error (\d+)\)", str(error))) and int(quoted[1]) in NO_ROOM | NO_ACCESS:
            return OSError(int(quoted[1]), os.strerror(int(quoted[1])))
        error = error.__context__
    return None


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (cause := disk_error(error)) is None:
            raise
        verb = "write to" if cause.errno in NO_ROOM else "use"
        raise InputError(f"Cannot {verb} {cause.filename or folder}: {cause.strerror}.") from error


def run_script(main: Callable[[], object]) -> None:
    """End with the message alone where a traceback would tell the user nothing more."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A notice may quote a prompt that the log's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    # TensorBoard's writer thread prints a full disk's traceback, and hands the error to the main thread as well.
    report = threading.excepthook
    threading.excepthook = lambda failure: None if disk_error(failure.exc_value) else report(failure)
    try:
        main()
    except (InputError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    finally:
        threading.excepthook = report
