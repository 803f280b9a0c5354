"""Compile the kernels that are about to be needed side by side, and tell whoever is waiting at a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

_said: set[str] = set()


def compile_ahead(builders: Iterable[Callable[[Any], Any]], device: torch.device, what: str) -> None:
    """Each builder makes kernels for a `Card`. Their `variants` are compiled on return, and no thread is left.

    A variant that fails raises nothing here. A call that needs it compiles it again, and reports the cause.
    """
    from attnproc_kernels.runtime import compiler
    from attnproc_kernels.runtime.launch import Card

    if (card := Card.of(device)).target is None:
        return
    with contextlib.suppress(Exception):
        on_paper = replace(card, on_paper=True)
        variants = dict.fromkeys(variant for build in builders for variant in build(on_paper).variants.values())
        compiler.side_by_side([partial(variant.compile, card.target) for variant in variants], partial(_say, what))


def _say(what: str) -> None:
    if what not in _said and sys.stderr and sys.stderr.isatty():
        _said.add(what)
        # A pipeline's progress bar is already on the screen, and this writes above it.
        tqdm.write(f"attnproc: compiling kernels for {what}. This happens once: they are kept on disk.", sys.stderr)
