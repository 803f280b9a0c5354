"""What `patch` did."""

from collections import Counter
from dataclasses import dataclass, field

from attnproc.integrations import stock_path
from attnproc.ops.attention import serving
from attnproc.processors.switching import DEFINED_OUTSIDE
from attnproc.settings import Settings

_DROP_IN_ADVICE = (
    "To serve a class that is defined outside diffusers, have it call attnproc.scaled_dot_product_attention, "
    "or assign that to torch.nn.functional.scaled_dot_product_attention."
)
_DROP_IN_IS_ASSIGNED = (
    "torch.nn.functional.scaled_dot_product_attention is attnproc's, which serves a class that is defined outside "
    "diffusers wherever it calls that name."
)


@dataclass
class Component:
    """The attention layers of one model, counted by what they run on."""

    fused: int = 0
    attention_only: int = 0
    stock: Counter[str] = field(default_factory=Counter)  # By the reason.
    notes: Counter[str] = field(default_factory=Counter)  # Why layers in `attention_only` get no more, if for a cause.
    # Of the layers that were taken. The model itself is not kept, or a report would hold on to its memory.
    calls: Counter[serving.ExpectedCalls | None] = field(default_factory=Counter, repr=False, compare=False)


@dataclass(repr=False)
class Report:
    target: str
    components: dict[str, Component]
    settings: Settings = Settings()

    @property
    def taken(self) -> int:
        """The number of layers on our attention."""
        return sum(component.fused + component.attention_only for component in self.components.values())

    @property
    def stock(self) -> Counter[str]:
        """The number of layers left stock, by the reason."""
        return sum((component.stock for component in self.components.values()), Counter())

    def __repr__(self) -> str:
        if not self.taken:
            return layer_table(self)
        # Asked only now, because asking starts CUDA, after which a process cannot fork.
        calls = {name: component.calls for name, component in self.components.items()}
        return f"{layer_table(self)}\n{serving.describe(serving.best_device(), self.settings, calls)}"


def layer_table(report: Report) -> str:
    """The report without its backends."""
    if not report.components:
        return f"{report.target} holds no attention layer that attnproc knows"
    width = max(map(len, ["component", *report.components]))
    lines = [f"{'component':{width}}  fused  attention only  stock"]
    for name, layers in report.components.items():
        lines.append(f"{name:{width}}  {layers.fused:5}  {layers.attention_only:14}  {layers.stock.total():5}")
        lines += [f"  {count} attention only: {note}" for note, count in layers.notes.items()]
        lines += [f"  {count} stock: {reason}" for reason, count in layers.stock.items()]
    if any(reason.endswith(DEFINED_OUTSIDE) for reason in report.stock):
        lines.append(_DROP_IN_IS_ASSIGNED if stock_path.drop_in_is_assigned() else _DROP_IN_ADVICE)
    return "\n".join(lines)
