"""The oracle for every backend: SDPA's MATH backend in float64.

    @on_every_backend
    def test_something(target):
        check(target.case(keys=77, causal=True))

`check` runs both passes, and bounds each result's error by a multiple of the error that MATH makes in the same dtype.
"""

import contextlib
import dataclasses
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnproc
from attnproc import dispatch
from attnproc.ops.attention import dropout
from tests.conftest import ARCHITECTURE

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
HALF = (torch.float16, torch.bfloat16)
# Several tiles each way, the last one ragged. The interpreter is too slow for more than two of the kernels' tiles.
QUERIES, KEYS = (411, 333) if ON_GPU else (137, 150)
STOCK_ERRORS = 3
SEED = torch.tensor(0x2F0E1D2C_B3A49586, device=DEVICE)


@dataclasses.dataclass(frozen=True)
class Target:
    backend: str
    dtype: torch.dtype

    def __str__(self):
        return f"{self.backend}-{self.dtype}".replace("torch.", "")

    def random(self, *shape):
        return torch.randn(shape).to(DEVICE, self.dtype)

    def case(self, batch=1, queries=QUERIES, keys=KEYS, heads=1, dim=64, *, kv_heads=None, v_dim=None, **options):
        kv_heads, v_dim = kv_heads or heads, v_dim or dim
        q, d_out = self.random(batch, queries, heads, dim), self.random(batch, queries, heads, v_dim)
        k, v = self.random(batch, keys, kv_heads, dim), self.random(batch, keys, kv_heads, v_dim)
        return Case(self.backend, q, k, v, d_out, **options)


@dataclasses.dataclass
class Case:
    backend: str
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    d_out: torch.Tensor
    mask: torch.Tensor | None = None
    causal: bool = False
    scale: float | None = None
    grads: tuple[str, ...] = ("q", "k", "v")
    dropout_p: float = 0.0  # always with SEED

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def attend(self, q, k, v, mask=None):
        # The mma backward kernel takes masks that the forward one does not. Only "auto" leads to it then.
        only_backward = self.backend == "mma" and self.grads and ARCHITECTURE != 75 and not is_key_mask(mask)
        backend = "auto" if only_backward else self.backend
        options = {"causal": self.causal, "scale": self.scale, "dropout_p": self.dropout_p, "backend": backend}
        with mock.patch.object(dropout, "draw_seed", SEED.to) if self.dropout_p else contextlib.nullcontext():
            return attnproc.attention(q, k, v, mask=mask, **options)

    def kept(self):
        """The weights that dropout must keep, as [batch, heads, queries, keys]."""
        (batch, queries, heads, _), device = self.q.shape, self.q.device
        rows = torch.arange(batch * heads * queries, device=device).view(batch, heads, queries)
        keys = torch.arange(self.k.shape[1], device=device)
        return dropout.is_kept(SEED.to(device), rows, keys, queries, self.dropout_p)


def is_key_mask(mask):
    """Or none at all."""
    return mask is None or (mask.dtype == torch.bool and all(size == 1 for size in mask.shape[-3:-1]))


def on(*targets):
    """The Hopper kernels run once for each tiling, whatever the shape would get. short_kv treats dtypes alike."""
    values = []
    for target in targets:
        if target.backend == "hopper":
            for tiling in ("m128", "m192", "short_kv")[: 3 if target.dtype == torch.bfloat16 else 2]:
                marks = [pytest.mark.hopper, pytest.mark.tiling(tiling)]
                values.append(pytest.param(target, id=f"{target}-{tiling}", marks=marks))
        else:
            values.append(pytest.param(target, id=str(target), marks=[pytest.mark.mma] * (target.backend == "mma")))
    return pytest.mark.parametrize("target", values)


TARGETS = [
    *(Target(backend, dtype) for backend in ("hopper", "mma") for dtype in HALF),
    *(Target(backend, dtype) for backend in ("triton", "chunked") for dtype in (*HALF, torch.float32)),
]
on_every_backend = on(*TARGETS)
in_half_precision = on(*(target for target in TARGETS if target.dtype in HALF))
# For what does not depend on the dtype.
KERNELS = (Target("hopper", torch.bfloat16), Target("mma", torch.float16), Target("triton", torch.float16))
once_a_backend = on(*KERNELS, Target("chunked", torch.float32))


def out_of_scope(case):
    """Why the backend need not take this case. Written apart from dispatch, so that a wrong refusal fails."""
    dim, v_dim = case.q.shape[3], case.v.shape[3]
    if case.backend == "triton" and case.q.dtype == torch.bfloat16 and not ON_GPU:
        return "Triton's interpreter is wrong in bfloat16"
    if case.backend == "triton" and case.q.dtype == torch.float32 and dim > 256 and ARCHITECTURE in (86, 89, 120):
        return "float32 above head dim 256 does not fit 99 KB of shared memory"
    if widest := {"hopper": 256, "mma": 160 if ARCHITECTURE == 75 else 256}.get(case.backend):
        is_biased = case.mask is not None and case.mask.dtype != torch.bool
        if max(dim, v_dim) > widest or dim % 8 or v_dim % 8:
            return f"these kernels take head dims that are multiples of 8, up to {widest}"
        if case.scale is not None and case.scale <= 0 and not is_biased:
            return "these kernels take no scale of zero or less"
        if case.backend == "mma" and not is_key_mask(case.mask):
            return "these kernels take only bool key masks"
    return None


@contextlib.contextmanager
def served(case):
    """Skip if the backend refuses a case that is out of its scope. Any other refusal, or a failed self-check, fails."""
    failures = len(dispatch.failures())
    try:
        yield
    except dispatch.BackendRefused:
        if (reason := out_of_scope(case)) and len(dispatch.failures()) == failures:
            pytest.skip(reason)
        raise


def both_passes(case, attend):
    """The output and the wanted gradients, by name. The inputs keep their strides and addresses."""
    inputs = {name: tensor for name in ("q", "k", "v", "mask") if (tensor := getattr(case, name)) is not None}
    inputs = {name: tensor.detach().requires_grad_(name in case.grads) for name, tensor in inputs.items()}
    out = attend(**inputs)
    grads = torch.autograd.grad(out, [inputs[name] for name in case.grads], case.d_out) if case.grads else ()
    return {"out": out.detach()} | {f"d{name}": grad for name, grad in zip(case.grads, grads, strict=True)}


def run(case, attend=None):
    with served(case):
        return both_passes(case, attend or case.attend)


def stock(case, dtype, backend=SDPBackend.MATH, kept=None):
    """What SDPA gives in this dtype. `backend=None` leaves the choice to torch, which then draws its own dropout.

    MATH drops all but the weights that are `kept`, which are the case's own unless given.
    """

    def attend(q, k, v, mask=None):
        causal = case.causal and mask is None
        if mask is not None:
            mask = mask[(None,) * (4 - mask.dim())]
            if case.causal:
                seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril()
                mask = mask & seen if mask.dtype == torch.bool else mask.where(seen, -math.inf)
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        if backend is None:  # Before Hopper, grouped heads can end on MATH. transformers then repeats them too.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) if x.shape[1] < q.shape[1] else x for x in (k, v))
        options = {"is_causal": causal, "scale": case.scale, "enable_gqa": q.shape[1] != k.shape[1]}
        with sdpa_kernel(backend) if backend else contextlib.nullcontext():
            if case.dropout_p and backend:
                return _with_given_dropout(
                    q, k, v, mask, case.kept() if kept is None else kept, case.dropout_p, options
                )
            return F.scaled_dot_product_attention(q, k, v, mask, case.dropout_p, **options).transpose(1, 2)

    tensors = {name: getattr(case, name).to(dtype).contiguous() for name in ("q", "k", "v", "d_out")}
    if case.mask is not None and case.mask.is_floating_point():
        tensors["mask"] = case.mask.to(torch.promote_types(case.mask.dtype, dtype))
    return both_passes(case.but(**tensors), attend)


def _with_given_dropout(q, k, v, mask, kept, dropout_p, options):
    """With the identity for v, SDPA gives its weights. Like MATH, this works in float32 at least, and rounds once."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    q, k, v, mask = (x.to(wide) if x is not None and x.is_floating_point() else x for x in (q, k, v, mask))
    identity = torch.eye(k.shape[2], dtype=wide, device=k.device).expand(*k.shape[:2], -1, -1)
    weights = F.scaled_dot_product_attention(q, k, identity, mask, **options) * kept / (1 - dropout_p)
    return (weights @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)).to(dtype).transpose(1, 2)


def rms(tensor):
    return tensor.double().square().mean().sqrt().item()


def largest(tensor):
    return tensor.abs().max().item()


def check(case, results=None, oracle=torch.float64):
    """Assert that the backend's results, or the given ones, are right, and return them."""
    results = results or run(case)
    dtype = case.q.dtype
    exact, usual = stock(case.but(grads=("q", "k", "v", *set(case.grads) & {"mask"})), oracle), stock(case, dtype)
    # MATH rounds once, at the end, and may be exact by luck. A fused kernel also rounds P and dS, and in
    # float32 it has an approximate exp2. So allow one rounding of the terms that are summed as well.
    rounding = max(torch.finfo(dtype).eps, 2**-20)
    terms = _terms(case, exact)
    for name, result in results.items():
        assert result.shape == usual[name].shape and result.dtype == usual[name].dtype, name
        assert result.isfinite().all(), f"{name} is not finite"
        for size in rms, largest:
            error, stock_error = size(result.double() - exact[name]), size(usual[name].double() - exact[name])
            bound = STOCK_ERRORS * stock_error + rounding * max(size(exact[name]), terms[size].get(name, 0))
            assert error <= bound, f"{name}: {size.__name__} error {error:.3g} > {bound:.3g} (stock: {stock_error:.3g})"
    assert results["out"].is_contiguous()
    return results


def _terms(case, exact):
    """How large each gradient would be if the two terms of dS did not cancel, as they do where one key wins."""
    scale = case.q.shape[3] ** -0.5 if case.scale is None else abs(case.scale)
    by_query = (exact["out"] * case.d_out).norm(dim=-1, keepdim=True)
    by_key = (exact["dv"] * case.v).norm(dim=-1, keepdim=True)
    keys_seen = stock(case.but(v=case.k.double().square(), grads=(), dropout_p=0), torch.float64)["out"].sqrt()
    return {
        size: {
            "dq": scale * size(by_query * keys_seen),
            "dk": scale * size(by_key) * size(case.q),
            "dmask": size(by_query),
        }
        for size in (rms, largest)
    }


def assert_rounds_to(result, value):
    """`result` is `value`, but for a rounding or two."""
    value = torch.as_tensor(value, device=result.device).double().expand(result.shape)
    rounding = max(torch.finfo(result.dtype).eps, 2**-20)
    torch.testing.assert_close(result.double(), value, rtol=0, atol=2 * rounding * largest(value))


def assert_same_bits(results, others):
    assert results.keys() == others.keys()
    for name in results:
        assert torch.equal(results[name], others[name]), f"{name} differs"
