"""Extend a library when the program imports it. Importing diffusers' pipelines up front would take many seconds.

The import is the program's and not ours, so nothing that goes wrong here may break it.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

failures: dict[str, str] = {}
"""Why a module could not be extended, by its name."""


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action` with the named module: now if it has been imported, and otherwise as soon as it has."""
    if name in sys.modules:
        with _contained(name):
            action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


@contextlib.contextmanager
def _contained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures[name] = f"attnproc could not extend {name} ({type(error).__name__}: {error})"
        with contextlib.suppress(Warning):  # Under `-W error` the warning itself would end the import.
            warnings.warn(failures[name], stacklevel=1)


class _Watcher:
    """A finder that lets the other finders find one module, and adds a step to its loading."""

    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self.name, self.action = name, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == self.name:
            with _contained(name):
                return self._spec_with_action(path, target)
        return None

    def _spec_with_action(self, path: Sequence[str] | None, target: ModuleType | None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(self.name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == self.name:  # A loader may serve many modules.
                    with _contained(self.name):
                        self.action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
