import warnings
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

from attnproc import dispatch
from attnproc.ops.prologue import operator, reference
from attnproc.ops.prologue.function import prologue
from attnproc.runtime import choosing
from attnproc.settings import Settings
from attnproc_kernels.prologue import kernels, launchers
from attnproc_kernels.runtime.launch import Variant
from tests.ops.prologue.streams import assert_exact_to_rounding, exact, incoming, ours, stream, trainable

pytestmark = pytest.mark.filterwarnings("error::attnproc.dispatch.FallbackWarning")

TRITON = Settings("triton")
FORMS = {
    "flux": {"shape": (1, 9, 24, 128)},
    "sd35": {"shape": (2, 9, 38, 64), "rotated": 0},
    "cogvideox": {"shape": (2, 9, 48, 64), "kind": "layer", "rotated": 6},
    "wan": {"shape": (1, 9, 40, 128), "across_heads": True, "pairwise": True, "table_dtype": torch.float16},
    "qwen": {"shape": (1, 5, 24, 128), "pairwise": True, "weight_dtype": torch.float32},
    "ltx": {"shape": (1, 9, 1, 2048)},
    "ltx2": {"shape": (1, 5, 32, 128), "across_heads": True, "split": True},
    "split and padded": {"shape": (2, 7, 3, 12), "kind": "layer", "rotated": 5, "split": True},
    "auraflow": {"shape": (2, 5, 12, 256), "kind": "layer", "affine": False, "rotated": 0},
    "with a gain": {"shape": (2, 9, 48, 64), "kind": "layer", "rotated": 6, "gain": 0.18},
    "padded": {"shape": (2, 19, 3, 40), "kind": "layer", "rotated": 1},
    "padded across heads": {"shape": (2, 19, 3, 6), "kind": "layer", "across_heads": True},
    "no weights": {"shape": (3, 140, 2, 16), "affine": False},
    "one element a side": {"shape": (1, 1, 1, 8)},
}


@pytest.fixture
def launches(monkeypatch):
    """The tasks of the kernels that were launched."""
    tasks, bind = [], launchers.bind

    def bind_logging(form, task, *rest):
        run = bind(form, task, *rest)
        return lambda *tensors: tasks.append(task) or run(*tensors)

    monkeypatch.setattr(launchers, "bind", bind_logging)
    choosing.remembered.clear()
    return tasks


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def test_kernels_match_float64(device, launches, form, dtype):
    assert_exact_to_rounding([stream(device, dtype, **FORMS[form])])
    assert launches[0] == "forward" and launches[-1].endswith("backward")


@pytest.mark.parametrize("form", FORMS)
def test_specification_matches_float64(device, launches, form):
    assert_exact_to_rounding([stream(device, **FORMS[form])], backend="chunked")
    assert not launches


@pytest.mark.parametrize("backend", ["triton", "chunked"])
@pytest.mark.parametrize("lengths", [(5, 70), (0, 3)])
def test_streams_are_joined(device, backend, lengths):
    assert_exact_to_rounding([stream(device, shape=(2, n, 3, 16)) for n in lengths], backend=backend)


def test_streams_with_unlike_norms_are_joined(device):
    assert_exact_to_rounding([stream(device, kind="layer"), stream(device, pairwise=True)])
    assert_exact_to_rounding([stream(device), stream(device, split=True)], backend="chunked")


def _shifted(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


LAYOUTS = {
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "channels first": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "packed": lambda x: torch.cat([x, x, x], 2)[:, :, x.shape[2] : 2 * x.shape[2]],
    "odd token stride": lambda x: torch.nn.functional.pad(x.flatten(2), (0, 1))[..., :-1].unflatten(2, x.shape[2:]),
    "one element into its storage": _shifted,
    "broadcast tokens": lambda x: x[:, :1].expand(x.shape),
    "all strides zero": lambda x: x[0, 0, 0, 0].expand(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_input_and_gradient(device, layout):
    aligned = stream(device, torch.float16)
    assert_exact_to_rounding([aligned])
    x = LAYOUTS[layout](aligned.x.detach()).requires_grad_()
    assert_exact_to_rounding([aligned._replace(x=x)], LAYOUTS[layout](incoming([aligned])))


def test_unaligned_weights_and_strided_tables(device):
    x, norm, rope = aligned = stream(device, torch.float16, kind="layer")
    norm = norm._replace(weight=_shifted(norm.weight), bias=_shifted(norm.bias))
    rope = rope._replace(cos=rope.cos.T.contiguous().T, sin=_shifted(rope.sin))
    assert_exact_to_rounding([aligned._replace(norm=norm, rope=rope)])


def test_a_bound_layout_serves_other_values_but_not_another_eps_or_gain(device, launches):
    first = stream(device, torch.float16)
    others = [first._replace(norm=first.norm._replace(**change)) for change in ({"eps": 0.5}, {"gain": 0.5})]
    assert_exact_to_rounding([first])
    with mock.patch.object(launchers, "bind", side_effect=AssertionError):
        assert_exact_to_rounding([stream(device, torch.float16)])
    for other in others:
        assert_exact_to_rounding([other])


def test_offsets_beyond_32_bits(device):
    compact = stream(device, torch.float16, shape=(1, 3, 2, 16))
    storage = torch.empty(2**31 + 32, dtype=torch.float16, device=device)  # Only three pages are ever touched.
    x = storage.as_strided((1, 3, 2, 16), (0, 2**30, 16, 1)).copy_(compact.x.detach())
    assert torch.equal(prologue(compact._replace(x=x), settings=TRITON), prologue(compact, settings=TRITON))


@pytest.mark.parametrize("wanted", [0, 1, 2], ids=["x", "weight", "bias"])
def test_only_one_input_needs_a_gradient(device, launches, wanted):
    streams = [stream(device, kind="layer"), stream(device, kind="layer")]
    for index, tensor in enumerate(trainable(streams)):
        tensor.requires_grad_(index == 3 + wanted)
    assert_exact_to_rounding(streams)
    assert launches[-1] == ("backward" if wanted == 0 else "affine backward")


@pytest.mark.parametrize("options", [{"dtype": torch.float64}, {"shape": (1, 2, 80, 128)}], ids=["float64", "wide"])
def test_what_no_kernel_takes_runs_on_the_specification(device, launches, options):
    assert_exact_to_rounding([stream(device, **options)])
    assert not launches


def test_tensors_of_the_wrong_size_raise(device):
    x, norm, rope = good = stream(device)
    short_weight = good._replace(norm=norm._replace(weight=norm.weight[:8]))
    narrow_table = good._replace(rope=rope._replace(sin=rope.sin[:, :8]))
    too_few_heads = stream(device, shape=(2, 13, 2, 16), split=True)._replace(x=x)
    for streams in ([short_weight], [narrow_table], [too_few_heads], [good, good._replace(x=x[:1])]):
        with pytest.raises(RuntimeError, match="(?i)size"):
            prologue(*streams, settings=TRITON)


def test_second_derivative(device):
    one = stream(device, kind="layer")

    def second_derivative(forward):
        (dx,) = torch.autograd.grad(forward(one).sin().sum(), one.x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), trainable([one]))

    results = second_derivative(lambda s: prologue(s, settings=TRITON))
    torch.testing.assert_close(results, second_derivative(reference.forward), rtol=1e-4, atol=1e-4)


def test_forward_derivative(device):
    one = stream(device)
    tangent, d_out = incoming([one]), incoming([one])
    with torch.no_grad(), forward_ad.dual_level():
        out = prologue(one._replace(x=forward_ad.make_dual(one.x, tangent)), settings=TRITON)
        along_tangent = (forward_ad.unpack_dual(out).tangent * d_out).sum()
    torch.testing.assert_close(along_tangent, (exact([one], d_out)[1] * tangent).sum(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"kind": "layer", "gain": 0.5}, {"affine": False, "rotated": 0}], ids=["full", "bare"]
)
def test_operators_pass_opcheck(device, options):
    streams = [stream(device, shape=(2, n, 2, 16), **options) for n in (3, 5)]
    tensors, description = operator.flatten(streams)
    torch.library.opcheck(operator.prologue, (tensors, "triton", *description))
    tensors, description = operator.flatten(streams[:1])
    arguments = incoming(streams[:1]), "kind" in options, [t.detach() for t in tensors], "triton", *description
    torch.library.opcheck(operator.prologue_backward, arguments)


def test_compiles_without_a_break_and_keeps_every_gradient(device, launches):
    torch.compiler.reset()
    streams = [stream(device, rotated=0, affine=False), stream(device)]
    out = torch.compile(prologue, fullgraph=True, backend="aot_eager")(*streams, settings=TRITON)
    d_out = incoming(streams)
    results = out, *torch.autograd.grad(out, trainable(streams), d_out)
    torch.testing.assert_close(results, exact(streams, d_out), check_dtype=False, rtol=1e-5, atol=1e-5)
    assert launches


def _off_by_a_token(launch):
    return lambda x, *others: launch(x.roll(1, 1), *others)


@pytest.mark.parametrize("task", ["forward", "affine backward"])
@pytest.mark.parametrize("fault", [_off_by_a_token, lambda launch: lambda *tensors: None], ids=["wrong", "idle"])
def test_a_faulty_kernel_gives_the_right_result_and_one_warning(device, monkeypatch, request, task, fault):
    bind, kernel = Variant.bind, kernels.forward if task == "forward" else kernels.backward

    def bind_faulty(variant, *rest):
        return fault(bind(variant, *rest)) if variant.kernel is kernel else bind(variant, *rest)

    monkeypatch.setattr(Variant, "bind", bind_faulty)
    dispatch.forget()
    request.addfinalizer(dispatch.forget)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_exact_to_rounding([stream(device), stream(device)])
    assert [warning.category for warning in caught] == [dispatch.FallbackWarning]
    assert "prologue" in str(caught[0].message)


def test_the_self_check_leaves_the_random_generator_alone(device):
    streams = [stream(device)]
    d_out, state = incoming(streams), torch.get_rng_state()
    dispatch.forget()
    ours(streams, d_out)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["flux", "sd35", "cogvideox", "wan", "ltx", "ltx2", "auraflow"])
@pytest.mark.not_on_turing
def test_long_streams_are_right_and_repeat_bit_for_bit(device, form):
    options = FORMS[form] | {"shape": (2, 1111, *FORMS[form]["shape"][2:])}
    streams = [stream(device, torch.bfloat16, **options | {"weight_dtype": torch.float32}) for _ in range(2)]
    d_out = incoming(streams)
    assert_exact_to_rounding(streams, d_out)
    first = ours(streams, d_out)
    for _ in range(200):
        assert all(map(torch.equal, ours(streams, d_out), first))
