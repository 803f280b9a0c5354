"""Extend a library when the program imports it. Importing diffusers' pipelines up front would take many seconds.

The import is the program's and not ours, so nothing that goes wrong here may break it.
"""

import contextlib
import warnings
from collections.abc import Callable
from types import ModuleType

import wrapt

failures: dict[str, str] = {}
"""Why a module could not be extended, by its name."""


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action` with the named module: now if it has been imported, and otherwise as soon as it has."""

    def hook(module: ModuleType) -> None:
        try:
            action(module)
        except Exception as error:
            failures[name] = f"attnproc could not extend {name} ({type(error).__name__}: {error})"
            with contextlib.suppress(Warning):  # Under `-W error` the warning itself would end the import.
                warnings.warn(failures[name], stacklevel=1)

    wrapt.register_post_import_hook(hook, name)
