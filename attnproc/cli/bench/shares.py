"""Speed on an emulated GeForce card. Only our kernels are slowed to its rate, so they are set against its peak."""

import statistics
from typing import Any

from attnproc.cli.bench.timing import Call, Peak, Stopwatch, typical
from attnproc.cli.common import UsageError
from attnproc.cli.shapes import Shape
from attnproc.runtime import triton_support
from attnproc_kernels.runtime.slowing import FLOAT32_RATE

NO_COMPARISON = (
    "only attnproc's kernels are slowed to the emulated card's rate, so no other time can be set beside theirs"
)
MOST_DEVIATION = 0.1  # of the peak from a GeForce card's


def measure_peak(watch: Stopwatch) -> Peak:
    if absence := triton_support.absence():
        raise UsageError(f"a slowed card {absence}")
    from attnproc_kernels.runtime.peak import Products

    products = Products(watch.device)
    products()
    (times,) = watch.alternate(products)
    return Peak(products.flops / statistics.median(times), products.flops_a_clock())


def checked(peak: Peak) -> Peak:
    if abs(peak.flops_a_clock / FLOAT32_RATE - 1) > MOST_DEVIATION:
        raise UsageError(
            f"the slowed peak is {peak}, and not within {MOST_DEVIATION:.0%} of a GeForce card's {FLOAT32_RATE}. "
            "Either another program is using the GPU, or this driver runs the slowed code at another rate."
        )
    return peak


def of_peak(shape: Shape, watch: Stopwatch, forward: Call, both: Call | None = None) -> dict[str, Any]:
    """The share of each pass. With `both`, `forward` must be the training pass that `both` begins with."""
    assert watch.peak is not None
    times = watch.alternate(*map(watch.graphed, filter(None, (forward, both))))
    work = {"forward": (shape.flops(False), times[0])}
    if both:
        differences = [whole - part for part, whole in zip(*times, strict=True)]
        work |= {
            "backward": (shape.flops(True) - shape.flops(False), differences),
            "both": (shape.flops(True), times[1]),
        }
    shares = {name: flops / statistics.median(x) / watch.peak.flops_a_second for name, (flops, x) in work.items()}
    return {"peak": watch.peak._asdict(), "shares": shares, "theirs": {}, "ours": typical(times[-1])}
