"""measure(): what a tolerance did, by layer."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnproc.ops.attention.tolerance import outcomes
from attnproc.patching import attention_layers

_OUTSIDE = "(no layer)"


class Outcome(NamedTuple):
    """Over one layer's planned calls, and all their samples and heads."""

    calls: int
    kept: float  # the mean share of the tiles
    error: float  # the mean of the estimates
    worst_error: float


class Measurements:
    def __init__(self, by_layer: dict[str, list[Tensor]]) -> None:
        self._by_layer = by_layer

    @property
    def layers(self) -> dict[str, Outcome]:
        """Those that had a call planned. Reading this waits for the GPU."""
        found = {}
        for name, calls in self._by_layer.items():
            kept, errors = torch.cat([call.flatten(0, 1).cpu() for call in calls]).T
            found[name] = Outcome(len(calls), kept.mean().item(), errors.mean().item(), errors.max().item())
        return found

    def __repr__(self) -> str:
        if not (layers := self.layers):
            return "Every call ran exactly. Layers in training mode always do, and attnproc.explain gives other causes."
        width = max(map(len, ["layer", *layers]))
        lines = [f"{'layer':{width}}  calls  tiles kept  estimated error  worst head"]
        for name, (calls, kept, error, worst) in layers.items():
            lines.append(f"{name:{width}}  {calls:5}  {kept:10.1%}  {error:15.4f}  {worst:10.4f}")
        return "\n".join([*lines, "All other calls ran exactly."])


@contextmanager
def measure(target: Any = None) -> Iterator[Measurements]:
    """Record the share of tiles kept and the estimated error of this thread's calls. Print the result.

    Calls are named by their layer in `target`, a pipeline or a model. Recording changes no result.
    """
    by_layer: defaultdict[str, list[Tensor]] = defaultdict(list)
    running = [_OUTSIDE]

    def enter(name: str, *_: object) -> None:
        running.append(name)

    def leave(*_: object) -> None:
        running.pop()

    with ExitStack() as undo:
        for name, layer in () if target is None else attention_layers(target):
            undo.enter_context(layer.register_forward_pre_hook(partial(enter, name), prepend=True))
            undo.enter_context(layer.register_forward_hook(leave, always_call=True))
        token = outcomes.listener.set(lambda outcome: by_layer[running[-1]].append(outcome))
        undo.callback(outcomes.listener.reset, token)
        yield Measurements(by_layer)
