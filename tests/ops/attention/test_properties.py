"""Random shapes, strides, masks and value ranges against the oracle. Seeded, so a failure repeats."""

import math

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.reference import DEVICE, ON_GPU, check, on_every_backend, run

QUICK = settings(
    max_examples=40 if ON_GPU else 25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
LENGTHS = st.one_of(st.integers(1, 400 if ON_GPU else 70), st.sampled_from([63, 64, 65, 127, 128, 129]))
# (head dim, mask, causal). Each is a kernel to compile or to self-check, so only chunked math gets them all.
VARIANTS = {
    "hopper": [(64, None, False), (40, None, False), (64, "keys", False)],
    "mma": [(64, None, False), (40, None, False), (64, "keys", False)],
    "triton": [(64, None, False), (40, None, False), (64, "keys", False), (64, "bias", True)],
    "chunked": [(d, m, c) for d in (3, 16, 40) for m in (None, "keys", "bias") for c in (False, True)],
}


@st.composite
def laid_out(draw, tensor):
    """The same values in a window of a larger tensor, whose dimensions lie in any order."""
    order = draw(st.one_of(st.permutations(range(3)).map(lambda axes: [*axes, 3]), st.permutations(range(4))))
    margins = draw(st.tuples(*[st.integers(0, 1)] * 3, st.sampled_from([0, 8, 1])))
    sizes = [size + margin for size, margin in zip(tensor.shape, margins, strict=True)]
    storage = torch.empty_permuted(sizes, order, dtype=tensor.dtype, device=tensor.device).fill_(math.nan)
    return storage[tuple(slice(margin, None) for margin in margins)].copy_(tensor)


@st.composite
def cases(draw, target):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    dim, mask, causal = draw(st.sampled_from(VARIANTS[target.backend]))
    batch, kv_heads, group = (draw(st.integers(1, 3 if ON_GPU else 2)) for _ in range(3))
    queries, keys = draw(LENGTHS), draw(LENGTHS)
    case = target.case(batch, queries, keys, kv_heads * group, dim, kv_heads=kv_heads, causal=causal)
    case.q *= draw(st.sampled_from([1, 0, 0.05, 5, 40]))
    case.v *= draw(st.sampled_from([1, 0.1, 30]))
    if mask is not None:
        shape = (batch, 1, 1, keys) if mask == "keys" else (1, kv_heads * group, queries, keys)
        keep = (torch.rand(shape) < draw(st.sampled_from([0.5, 0.02, 0.98]))).to(DEVICE)
        case.mask = keep if mask == "keys" else target.random(*shape).where(keep, -math.inf)
    return case.but(**{name: draw(laid_out(getattr(case, name))) for name in ("q", "k", "v", "d_out")})


@on_every_backend
def test_any_call_agrees_with_the_oracle(target):
    run(target.case(queries=1, keys=1))  # A skip has to happen outside hypothesis.

    @QUICK
    @given(cases(target))
    def agrees(case):
        check(case)

    agrees()
