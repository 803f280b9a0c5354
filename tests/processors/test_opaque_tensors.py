"""Nested tensors, DTensors and their like go to torch's SDPA, and are reported as stock."""

import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers.transformer_bria import BriaAttention
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

import attnproc
from attnproc.dispatch import backends_used
from tests.common import assert_matches
from tests.integrations.test_transformers import states, tiny, tokens
from tests.pipelines import no_sdpa
from tests.processors.fused.models import assert_same
from tests.processors.layers import PROCESSORS, every_layer, pair
from tests.processors.test_interception import SDPA, Observing, Split

pytestmark = [
    pytest.mark.usefixtures("fresh_dispatch"),
    pytest.mark.filterwarnings("ignore:attnproc found nothing", "ignore:The PyTorch API of nested tensors"),
]


@pytest.fixture(autouse=True)
def math_kernel():
    """DTensor has no rule for the backward pass of the CPU's fused kernel."""
    with sdpa_kernel(SDPBackend.MATH):
        yield


@pytest.fixture(scope="module")
def one_rank():
    """A mesh in this process."""
    if sys.platform == "win32":
        pytest.skip("the loopback interface has no fixed name on Windows")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.fixture
def mesh(one_rank, math_kernel):
    try:
        SDPA(*[distribute_tensor(torch.ones(2, 2, 3, 8), one_rank, [Shard(1)])] * 3)
    except RuntimeError:
        pytest.skip("the MATH kernel of this torch cannot take split heads")
    return one_rank


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def results(model, out):
    out.sin().sum().backward()
    return {"out": out} | {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def assert_left_to_torch(model, kind, layers=1):
    report = attnproc.patch(model)
    assert not backends_used() and not report.taken
    assert report.stock == {f"its tensors ({kind}) are left to torch's SDPA": layers}


def parallelize(model, mesh, local=False):
    """Heads are split from the projections of q, k and v to those of the output."""
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear) and ("attn" in name or "Attention" in name):
            is_output = "out" in name or name.endswith(("o_proj", ".o"))
            parallelize_module(
                module, mesh, RowwiseParallel() if is_output else ColwiseParallel(use_local_output=local)
            )
    return model


@pytest.mark.parametrize("name", PROCESSORS)
def test_projections_that_give_dtensors(name, mesh):
    stock, ours = pair(name)
    assert_left_to_torch(parallelize(ours, mesh), "DTensor")
    with implicit_replication():  # Of the norms' weights and the rotary tables.
        assert_same(results(ours, whole(ours())), results(stock, stock()))
    assert_left_to_torch(ours, "DTensor")


def test_projections_that_give_local_tensors_stay_fused(one_rank):
    stock, ours = (parallelize(layer, one_rank, local=True) for layer in pair("flux"))
    with no_sdpa():
        found = results(ours, ours())
    assert_same(found, results(stock, stock()))
    assert attnproc.patch(ours).components["Layer"].fused == 1


@pytest.mark.parametrize(("kind", "implementation"), [("llama", "sdpa"), ("llama", "eager"), ("t5", "sdpa")])
def test_dtensors_in_transformers(kind, implementation, mesh):
    stock, ours = (parallelize(tiny(kind, implementation), mesh) for _ in range(2))
    assert_left_to_torch(ours, "DTensor", layers=2)
    with implicit_replication():
        assert_same(*(results(model, states(model, tokens("right"))) for model in (ours, stock)))
    assert_left_to_torch(ours, "DTensor", layers=2)


def test_a_compiled_layer_with_dtensors(mesh):
    torch.compiler.reset()
    stock, ours = (parallelize(layer, mesh) for layer in pair("sd"))
    assert_matches(torch.compile(ours, fullgraph=True, backend="eager")(), stock())
    assert not backends_used()


def nested(layout, *shape, **options):
    return torch.nested.nested_tensor([torch.randn(length, *shape) for length in (3, 5)], layout=layout, **options)


@pytest.mark.parametrize(
    "make",
    [partial(Attention, 32, heads=2, dim_head=16), partial(BriaAttention, 32, heads=2, dim_head=16, pre_only=True)],
    ids=["fused", "twin"],
)
def test_a_jagged_batch(make):
    layer, x = make(), nested(torch.jagged, 32)
    expected = results(layer, layer(x).values())
    layer.zero_grad()
    assert attnproc.patch(layer).taken
    assert_same(results(layer, layer(x).values()), expected)
    assert_left_to_torch(layer, "nested")
    layer(x.values()[None])
    assert attnproc.patch(layer).taken and backends_used()


@pytest.mark.parametrize("way", ["called", "assigned", "assigned under a mode"])
@pytest.mark.parametrize("kind", ["jagged", "strided", "DTensor"])
def test_the_drop_in(kind, way, request, monkeypatch):
    if kind == "DTensor":
        x = distribute_tensor(torch.randn(2, 2, 5, 8, requires_grad=True), request.getfixturevalue("mesh"), [Shard(1)])
    else:
        x = nested(getattr(torch, kind), 2, 8, requires_grad=True).transpose(1, 2)
        x = x.contiguous() if kind == "strided" else x

    def dense(y):
        return y.full_tensor() if kind == "DTensor" else torch.cat(y.unbind(), 1)

    def run(function):
        out = dense(function(x, x, x, scale=0.5))
        return out, dense(torch.autograd.grad(out.sin().sum(), x)[0])

    expected = run(SDPA)
    if way != "called":
        monkeypatch.setattr(F, "scaled_dot_product_attention", attnproc.scaled_dot_product_attention)
    with Observing() if "mode" in way else torch.enable_grad():
        assert_matches(run(attnproc.scaled_dot_product_attention), expected)
    assert not backends_used()


class AtenOnly(torch.Tensor):
    """A wrapper that knows torch's operators, and no others."""

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        assert func.namespace == "aten"
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


@every_layer
@torch.no_grad()
def test_any_subclass_that_dispatches_for_itself(name):
    stock, ours = pair(name)
    assert_matches(ours(AtenOnly(ours.tokens)).inner, stock())
    assert "(AtenOnly) are left" in str(attnproc.patch(ours)) and not backends_used()


def test_the_drop_in_gives_a_subclass_the_call_that_it_intercepts():
    arguments = torch.randn(3, 2, 2, 5, 8).as_subclass(Split)
    assert_matches(attnproc.scaled_dot_product_attention(*arguments), SDPA(*arguments))
