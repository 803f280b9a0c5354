"""The sections that a checkout adds to `attnproc bench`."""

from functools import partial

from attnproc.cli.bench.kernels import measure_passes
from attnproc.cli.bench.plan import Section
from attnproc.cli.shapes import SHAPES
from benchmarks import layers, profiles, selfcheck_cost, small_wan, tolerance, training_examples
from benchmarks.denoisers.calls import CALLS
from benchmarks.layers import LAYERS
from benchmarks.profiles import CASES
from benchmarks.real_inputs import INPUTS
from benchmarks.selfcheck_cost import USES
from benchmarks.tolerance import CLIPS, NOISE
from benchmarks.training_examples import EXAMPLES

_forward, _both = (partial(measure_passes, backward=backward) for backward in (False, True))
_portable, _portable_both = (partial(passes, backend="triton") for passes in (_forward, _both))
_TRAINED_ON = ["bias-flux", "bias-pixart", "regions-flux", "d256-auraflow", "learned-bias"]
_INFERRED = [name for name in INPUTS if name != "learned-bias"]
_PORTABLE = ["sdxl-self-4096", "sd3-joint", "flux-joint"]
_kernels = partial(Section, rivals=["sdpa"], has_shares=True)

SECTIONS = {
    "inputs": _kernels("the forward kernel on masks, trained and sharp scores", _forward, INPUTS, _INFERRED),
    "inputs-both": _kernels("both passes on those", _both, INPUTS, _TRAINED_ON),
    "portable": _kernels('the forward pass on backend="triton"', _portable, SHAPES, _PORTABLE),
    "portable-both": _kernels('both passes on backend="triton"', _portable_both, SHAPES, _PORTABLE),
    "denoisers": _kernels("the forward kernel on every denoiser's calls", _forward, CALLS, [*CALLS]),
    "layer": Section("the host time of a layer in both passes", layers.measure, LAYERS, [*LAYERS], ["stock"]),
    "profile": Section("time by GPU kernel, clock and power", profiles.measure, CASES, [*CASES], ["stock"]),
    "selfcheck": Section("what the self-check costs", selfcheck_cost.measure, USES, [*USES], ["none"]),
    "clips": Section("a tolerance on trained attention", tolerance.measure_clip, CLIPS, [*CLIPS], ["sdpa"]),
    "noise": Section("a tolerance with nothing to skip", tolerance.measure_noise, NOISE, [*NOISE], ["stock"]),
    "video": Section("a tolerance's effect on a video", small_wan.measure, small_wan.SIZES, ["small-wan"], ["stock"]),
    "examples": Section("the training examples", training_examples.measure, EXAMPLES, [*EXAMPLES], ["stock"]),
}
