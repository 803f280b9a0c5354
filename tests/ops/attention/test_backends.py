"""Which backend a call gets, and what the user hears about it."""

import os
import subprocess
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import attnproc
from attnproc import dispatch
from attnproc.ops.attention import arguments, backends
from attnproc.runtime import choosing
from attnproc.settings import BACKEND_NAMES
from attnproc_kernels.attention.hopper import tuning as hopper_tuning
from attnproc_kernels.attention.portable import passes as portable
from attnproc_kernels.attention.portable import tuning
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.runtime import DoesNotFit, cards, interpreter, launch, targets
from attnproc_kernels.runtime.launch import Card, Variant
from tests.reference import DEVICE, ON_GPU, Target, check, run

pytestmark = pytest.mark.usefixtures("fresh_dispatch")
AUTO = Target("auto", torch.float16)
FAMILIES = [pytest.param("hopper", marks=pytest.mark.hopper), pytest.param("mma", marks=pytest.mark.mma), "triton"]


def explain(case, **options):
    return attnproc.explain(case.q, case.k, case.v, mask=case.mask, causal=case.causal, backend=case.backend, **options)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("options", "backend", "reason"),
    [
        ({}, "hopper", None),
        ({"keys": 77}, "triton", "in a small call"),
        ({"keys": 77, "batch": 8, "heads": 20}, "hopper", None),
        ({"dim": 160}, "triton", "in a small call"),
        ({"dim": 256, "heads": 20}, "hopper", None),
        ({"dim": 264}, "triton", "at most 256, not 264"),
        ({"causal": True}, "hopper", None),
        ({"queries": 1}, "triton", "does not split the keys"),
        ({"dim": 520}, "chunked", "at most 512, not 520"),
    ],
)
def test_an_h100_gets_the_fastest_backend_that_can_serve(options, backend, reason):
    explanation = explain(AUTO.case(**options))
    assert explanation.backend == backend
    assert reason in str(explanation) if reason else not explanation.refusals


def test_a_named_backend_raises_with_every_reason():
    case = Target("triton", torch.float64).case(dim=520)
    with pytest.raises(dispatch.BackendRefused, match=r"(?s)not torch.float64.*not 520"):
        attnproc.attention(case.q, case.k, case.v, backend="triton")


@pytest.mark.parametrize("capability", [(6, 1), (7, 0)])
def test_an_old_card_is_refused_before_anything_compiles(no_emulation, monkeypatch, capability):
    monkeypatch.setattr(interpreter, "INTERPRETING", False)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(Variant, "compile", None)
    shape = torch.Size([1, 200, 2, 64])
    call = arguments.Call(Problem(torch.float16, 64, 64), torch.device("cuda", 0), shape, shape)
    for backend in backends.BACKENDS.values():
        assert any("this card has {}.{}".format(*capability) in reason for reason in backend.refusals(call))
    if ON_GPU:
        with pytest.warns(dispatch.FallbackWarning, match="Turing"):
            check(AUTO.case())
        assert dispatch.backends_used() == {"chunked"} and not dispatch.failures()


@pytest.mark.gpu
def test_falling_back_on_a_gpu_warns_once_a_cause_with_the_cure():
    with pytest.warns(dispatch.FallbackWarning) as caught:
        for keys in (200, 300):
            case, wide = AUTO.case(keys=keys), AUTO.case(keys=keys, dim=520)
            attnproc.attention(wide.q, wide.k, wide.v)
            attnproc.attention(case.q.double(), case.k.double(), case.v.double())
    first, second = (str(warning.message) for warning in caught)
    assert "not 520" in first and 'backend="chunked"' in first and "float64" in second


@pytest.mark.not_on_turing
def test_chunked_math_is_silent_on_a_cpu_when_asked_for_or_where_it_is_fastest():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        attnproc.attention(*torch.randn(3, 1, 5, 2, 8))
        attnproc.attention(*torch.randn(3, 1, 5, 2, 8, device=DEVICE), backend="chunked")
        attnproc.attention(*torch.randn(3, 1, 5, 1, 512, device=DEVICE))
    assert dispatch.backends_used() == {"chunked"}


def test_a_backward_pass_that_cannot_fit_is_refused_before_the_forward_pass(monkeypatch):
    monkeypatch.setattr(Variant, "shared_memory", lambda self, card: 2**40 * ("_dq" in self.kernel.__name__))
    case = Target("triton", torch.float16).case()
    assert explain(case).backend == "triton"
    with pytest.raises(dispatch.BackendRefused, match="shared memory.*portable_dq"):
        case.attend(case.q.requires_grad_(), case.k, case.v)


def test_smaller_tiles_are_tried_before_giving_up(monkeypatch):
    monkeypatch.setattr(Variant, "shared_memory", lambda self, card: self.config.tile_m * self.config.tile_n)
    problem, target = Problem(torch.float16, 64, 64), Card.of(torch.empty(0, device=DEVICE).device).target
    config = portable.forward(problem, Card(target, 16 * 32, 1)).variants["forward"].config
    assert config.tile_m * config.tile_n == 16 * 32
    with pytest.raises(DoesNotFit, match="needs 256 bytes.*has 255"):
        portable.forward(problem, Card(target, 255, 1))


def test_tiles_must_fit_a_b200s_tensor_memory_too(monkeypatch):
    def compile_with(columns_a_row):
        def fake(variant, target):
            return SimpleNamespace(metadata=SimpleNamespace(shared=0, tmem_size=variant.config.tile_m * columns_a_row))

        monkeypatch.setattr(Variant, "compile", fake)
        return portable.forward(Problem(torch.float16, 64, 64), Card(launch.GPUTarget("cuda", 100, 32), 2**18, 148))

    assert [compile_with(columns).variants["forward"].config.tile_m for columns in (4, 16)] == [128, 32]
    with pytest.raises(DoesNotFit, match="needs 1,024 columns of tensor memory.*has 512"):
        compile_with(64)


@pytest.mark.skipif(bool(torch.version.hip), reason="pretends to have another of NVIDIA's cards")
def test_a_card_that_triton_cannot_compile_for_costs_one_line(no_emulation, monkeypatch, capfd):
    gpu = SimpleNamespace(major=99, minor=0, shared_memory_per_block_optin=2**16, multi_processor_count=1)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert targets.is_compilable(launch.GPUTarget("cuda", 87, 32))
    with monkeypatch.context() as there, pytest.raises(DoesNotFit, match="compiles for sm990") as refusal:
        there.setattr(interpreter, "INTERPRETING", False)
        there.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
        Card.of(torch.device("cuda", 9))
    assert "\n" not in str(refusal.value) and capfd.readouterr() == ("", "")
    # The refusal is no failure, so nothing asks for a bug report.
    monkeypatch.setattr(Card, "of", mock.Mock(side_effect=refusal.value))
    with pytest.raises(dispatch.BackendRefused, match="compiles for sm990"):
        explain(Target("triton", torch.float16).case())
    assert not dispatch.failures()


@pytest.mark.parametrize(
    ("spills", "chosen"),
    [((100, 0, 0), "m192"), ((330, 24, 0), "m128"), ((330, 200, 0), "short_kv"), ((330, 200, 250), "m128")],
)
def test_a_tiling_that_spills_heavily_gives_way_to_the_next(monkeypatch, spills, chosen):
    by_tiling = dict(zip(hopper_tuning.tilings_from("m192"), spills, strict=True))
    monkeypatch.setattr(Variant, "local_memory", lambda variant, card: by_tiling[variant.config])
    variants = (Variant(None, (), tuple, tiling) for tiling in by_tiling)
    assert launch.first_unspilled(variants, Card(None, 2**20, 132)).config == chosen


@pytest.mark.hopper
@pytest.mark.tiling("m192")
def test_the_driver_shows_a_kernel_that_spills(monkeypatch):
    """Three consumers have no registers for 128 keys a step beside a head of 128."""
    tiles, crowded = hopper_tuning.forward_tiles, hopper_tuning.Tiles(consumers=3, tile_n=128, stages=2, held_stages=1)
    monkeypatch.setattr(hopper_tuning, "forward_tiles", lambda *key: crowded if key[1] == "m192" else tiles(*key))
    check(Target("hopper", torch.bfloat16).case(dim=128, grads=()))
    (kernels,) = choosing._kernels.values()
    assert kernels.variants["forward"].config.consumers == 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("dim", "keys"), [(40, 333), (80, 333), (160, 333), (512, 333), (80, 77), (160, 77)])
def test_the_tiles_of_a_99_kb_card_are_right(monkeypatch, dtype, dim, keys):
    """Choose tiles as for an RTX 3090, and run those on the card at hand, under the same budget."""
    case = Target("triton", dtype).case(2, keys=keys, heads=2, dim=dim)
    here = Card.of(case.q.device)
    small = Card(launch.GPUTarget("cuda", 86, 32), 99 * 1024, here.multiprocessors)
    problem = Problem.of(case.q, case.v, None, False, 1.0, training=True)
    try:
        chosen = {**portable.forward(problem, small).variants, **portable.backward(problem, small).variants}
    except DoesNotFit:
        assert dtype == torch.float32 and dim > 256
        return
    monkeypatch.setattr(tuning, "_SM90", tuning._OTHERS)
    monkeypatch.setattr(tuning, "_SM90_SMALL", {})
    monkeypatch.setattr(Card, "of", lambda device: Card(here.target, small.shared_memory, here.multiprocessors))
    check(case)
    # Hopper's wgmma keeps more in shared memory, so the budget alone can lead to other tiles than the 3090's.
    dispatch.forget()
    monkeypatch.setattr(portable, "_candidates", lambda kernel, *_: [chosen[kernel]])
    monkeypatch.setattr(Card, "of", lambda device: here)
    check(case)


@pytest.mark.parametrize("backend", FAMILIES)
def test_fifty_lengths_share_one_variant(backend):
    lengths = range(900, 1100, 4) if ON_GPU else (129, 144, 161)
    for length in lengths:
        run(Target(backend, torch.float16).case(queries=length + length % 3, keys=length, heads=3, dim=40))
        if length == lengths[0]:
            compilations = launch._compile.cache_info().misses
    assert len(choosing._kernels) == 1
    assert launch._compile.cache_info().misses == compilations


def call_of(batch, heads, queries, keys, dim, mask=None, training=False):
    q, v = (torch.empty(batch, length, heads, dim, dtype=torch.bfloat16, device="meta") for length in (queries, keys))
    shapes = {"keys": (batch, 1, 1, keys), "pairs": (1, 1, queries, keys), "heads": (1, heads, queries, keys)}
    bias = mask and q.new_empty(shapes[mask])
    return arguments.Call(Problem.of(q, v, bias, False, 1.0, training), q.device, q.shape, v.shape)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((2, 48, 17776, 17776, 64), "m192"),  # CogVideoX: many waves
        ((2, 24, 333, 4429, 64), "m192"),  # SD3's text: one wave instead of two
        ((2, 10, 4096, 4096, 64), "m128"),  # SDXL: a fourth wave of m192 would be a third full
        ((1, 24, 4608, 4608, 128), "m128"),  # Flux
        ((2, 48, 17776, 17776, 64, "keys"), "m128"),
        ((2, 12, 4360, 4360, 256), "m128"),  # AuraFlow
        ((2, 16, 4096, 4096, 72), "m192"),  # PixArt
        ((2, 8, 1024, 1024, 80), "m128"),  # SD 1.5: one wave either way
        ((2, 32, 6144, 126, 64), "short_kv"),  # LTX-2's video over its audio
        ((2, 32, 7392, 128, 64, "keys"), "m128"),  # LTX's over its prompt
        ((2, 16, 4096, 300, 72, "keys"), "short_kv"),  # PixArt's
        ((21, 40, 3600, 5, 128), "short_kv"),  # Wan Animate's over a face
        ((2, 20, 1024, 77, 64), "in a small call"),  # SDXL's over its prompt
        ((2, 16, 256, 256, 72), "in a small call"),  # DiT
        ((2, 8, 256, 1024, 160), "in a small call"),
        ((28160, 5, 16, 16, 64), "over so few tokens"),  # across frames
        ((50, 5, 9216, 1, 64), "over so few tokens"),  # over one image embedding
        ((2, 64, 512, 512, 64, "heads"), "under a mask for each head"),  # T5
        ((2, 64, 512, 512, 64, "pairs"), "m128"),
    ],
    ids=str,
)
def test_each_call_gets_the_tiles_or_the_family_that_was_measured_fastest(sizes, expected):
    call = call_of(*sizes)
    reason = hopper_tuning.loses_to_portable(call.problem, call.q_shape, call.v_shape[1])
    assert (reason or backends.FORWARD["hopper"].tiling(call)[0]).startswith(expected)


@pytest.mark.parametrize(
    ("sizes", "family"),
    [
        ((1, 24, 4608, 4608, 128, None), "hopper"),
        ((2, 12, 4360, 4360, 256, None), "portable"),
        ((1, 24, 4608, 4608, 128, "pairs"), "hopper"),
        ((2, 10, 4096, 77, 64, None), "hopper"),
        ((28160, 5, 16, 16, 64, None), "portable"),
        ((28160, 5, 16, 200, 64, None), "portable"),
    ],
    ids=str,
)
def test_hoppers_forward_pass_gets_the_first_backward_pass_that_is_willing(no_emulation, monkeypatch, sizes, family):
    monkeypatch.setattr(interpreter, "INTERPRETING", False)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(name="NVIDIA H100"))
    call = call_of(*sizes, training=True)._replace(device=torch.device("cuda", 0))
    assert backends.backward_entry("hopper", call).family == family
    assert backends.backward_entry("triton", call).family == "portable"
    # After the portable forward pass "auto" tries the same one, and then the portable one.
    tried = [backend.variant(call)[-1][0] for backend in backends._automatic(call) if backend.name == "triton"]
    assert tried == [*dict.fromkeys([family, "portable"])]


@pytest.mark.parametrize("backend", BACKEND_NAMES)
@pytest.mark.parametrize("shape", [(1, arguments.MAX_TOKENS + 1, 1, 8), (2**10, 2**10, 2**9 + 1, 8)])
def test_sizes_beyond_the_limits_are_refused_at_once(backend, shape):
    x = torch.zeros(8, device=DEVICE, dtype=torch.float16).expand(shape)
    with pytest.raises(ValueError, match="at most 16,777,216 tokens"):
        attnproc.attention(x, x, x, backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", FAMILIES)
def test_the_largest_length_is_served(backend):
    q = torch.randn(1, arguments.MAX_TOKENS, 1, 64, device=DEVICE, dtype=torch.float16)
    few = Target(backend, torch.float16).case()
    assert torch.equal(few.attend(q, few.k, few.v)[:, -500:], few.attend(q[:, -500:], few.k, few.v))
    # One key, the first, wins for every query.
    q[:, 0], few.q[:] = 8, 8
    assert torch.equal(few.attend(few.q, q, q), q[:, :1].expand_as(few.q))


@pytest.mark.gpu
def test_the_launcher_for_rocm_works_too(monkeypatch):
    if cards.emulated(DEVICE):
        pytest.skip("Triton's launcher loads the older card's binary, and not its PTX")
    monkeypatch.setattr(launch, "_bind_through_driver", lambda *arguments: launch._bind_through_triton(*arguments[:-1]))
    check(Target("triton", torch.float16).case(keys=77, mask=torch.rand(77, device=DEVICE) > 0.2))


TWO_CALLS = """
import torch, warnings, attnproc
from attnproc import dispatch
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", dispatch.FallbackWarning)
    for dim in (16, 32):
        x = torch.randn(1, 200, 2, dim, device="cuda")
        torch.testing.assert_close(attnproc.attention(x, x, x), attnproc.attention(x, x, x, backend="chunked"))
print(*dispatch.backends_used() - {"chunked"}, *(warning.message for warning in caught), sep="\\n")
"""


def two_calls(prelude="", **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    command = [sys.executable, "-c", prelude + TWO_CALLS]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()


@pytest.mark.gpu
@pytest.mark.not_on_turing
def test_a_cache_folder_that_cannot_be_written_gives_one_warning(tmp_path):
    (tmp_path / "file").touch()
    (warning,) = two_calls(TRITON_CACHE_DIR=str(tmp_path / "file" / "cache"))
    assert "Set TRITON_CACHE_DIR" in warning


@pytest.mark.gpu
def test_absent_triton_gives_one_warning():
    (warning,) = two_calls("import sys; sys.modules['triton'] = None")
    assert "install the `triton`" in warning


@pytest.mark.gpu
@pytest.mark.not_on_turing
def test_nvidia_cards_need_no_c_compiler_and_rocm_says_so(tmp_path):
    (line,) = two_calls(PATH="", CC="/no/such/compiler", TRITON_CACHE_DIR=str(tmp_path))
    assert "Install gcc or clang" in line if torch.version.hip else line == "triton"
