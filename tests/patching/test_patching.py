"""The three ways in, the way out, the report and the errors."""

import copy
import pickle

import diffusers
import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend
from diffusers.models.attention_processor import Attention, AttnProcessor, AttnProcessor2_0, SlicedAttnProcessor
from diffusers.models.transformers.transformer_flux import FluxAttention

import attnproc
from attnproc import EffAttnProcessor, dispatch
from tests.common import assert_differs, assert_matches, denoiser_of, is_ours
from tests.pipelines import FAMILIES, NAMES, denoiser, generate, no_sdpa, pipeline, predict

pytestmark = pytest.mark.usefixtures("without_gradients")


def by_dict(pipe, backend):
    pipe.set_attn_processor({name: EffAttnProcessor(backend) for name in denoiser_of(pipe).attn_processors})


WAYS_IN = {
    "patch": attnproc.patch,
    "pipeline": lambda pipe, backend: pipe.set_attn_processor(EffAttnProcessor(backend)),
    "model": lambda pipe, backend: denoiser_of(pipe).set_attn_processor(EffAttnProcessor(backend)),
    "dict": by_dict,
}


@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize("name", NAMES)
def test_each_way_in_gives_the_stock_output_and_unpatch_undoes_it(name, way, device):
    pipe, arguments = pipeline(name, device=device)
    model, inputs = denoiser_of(pipe), denoiser(name, device=device)[1]
    processors, expected = model.attn_processors, generate(pipe, arguments)

    WAYS_IN[way](pipe, "auto")
    assert_matches(generate(pipe, arguments), expected)
    with no_sdpa():
        predict(model, inputs)
        if way in ("patch", "pipeline"):
            generate(pipe, arguments)

    attnproc.unpatch(pipe)
    assert model.attn_processors == processors
    assert torch.equal(generate(pipe, arguments), expected)


@pytest.mark.parametrize("name", NAMES)
def test_whole_pipelines_run_on_the_portable_kernels(name, device):
    pytest.importorskip("triton")
    pipe, arguments = pipeline(name, device=device)
    expected = generate(pipe, arguments, num_inference_steps=1)
    attnproc.patch(pipe, backend="triton")
    dispatch.forget()
    with no_sdpa():
        assert_matches(generate(pipe, arguments, num_inference_steps=1), expected)
    assert dispatch.backends_used() == {"triton"}


@pytest.mark.download
@pytest.mark.parametrize("way", ["patch", "pipeline", "model"])
def test_a_trained_model_gives_the_stock_picture(way, device):
    pipe = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32").to(device)
    arguments = {"num_inference_steps": 3, "output_type": "np"}
    expected = generate(pipe, arguments)
    WAYS_IN[way](pipe, "auto")
    with no_sdpa():
        assert_matches(generate(pipe, arguments), expected)


def test_a_modular_pipeline_is_patched():
    pipe, _ = pipeline("flux")
    inputs = denoiser("flux")[1]
    expected = predict(pipe.transformer, inputs)
    modular = diffusers.FluxAutoBlocks().init_pipeline()
    modular.update_components(transformer=pipe.transformer, vae=pipe.vae)

    assert set(attnproc.patch(modular).components) == {"transformer", "vae"}
    attnproc.unpatch(modular)
    modular.set_attn_processor(EffAttnProcessor())
    with no_sdpa():
        assert_matches(predict(pipe.transformer, inputs), expected)


@pytest.mark.parametrize("make", [lambda **k: Attention(16, **k), lambda **k: FluxAttention(16, **k)])
def test_a_layer_can_be_built_with_our_processor(make):
    stock, ours, tokens = make(), make(processor=EffAttnProcessor()), torch.randn(2, 5, 16)
    ours.load_state_dict(stock.state_dict())
    expected = stock(tokens)
    with no_sdpa():
        assert_matches(ours(tokens), expected)


def test_a_dict_patches_only_the_layers_that_it_names():
    model, _ = denoiser("sd")
    model.set_attn_processor({n: EffAttnProcessor() if "attn1" in n else p for n, p in model.attn_processors.items()})
    assert all(is_ours(processor) == ("attn1" in name) for name, processor in model.attn_processors.items())


def test_the_report_counts_the_layers_and_gives_the_reasons():
    pipe, _ = pipeline("sd")
    pipe.vae.set_default_attn_processor()
    report = attnproc.patch(pipe)
    table, backends = str(report).split("\nbackend on ")
    assert backends.startswith("cuda" if torch.cuda.is_available() else "cpu")
    assert table.splitlines() == [
        "component     fused  attention only  stock",
        "vae               0               0      2",
        "  2 stock: AttnProcessor computes attention without SDPA",
        "text_encoder      0               2      0",
        "unet              8               0      0",
    ]
    assert (report.taken, report.stock.total()) == (10, 2)


def test_patching_twice_equals_patching_once():
    pipe, arguments = pipeline("flux")
    stock = generate(pipe, arguments)
    first, once = attnproc.patch(pipe), generate(pipe, arguments)
    assert attnproc.patch(pipe) == first
    assert torch.equal(generate(pipe, arguments), once)
    attnproc.unpatch(pipe)
    assert torch.equal(generate(pipe, arguments), stock)


@pytest.mark.filterwarnings("ignore:attnproc cannot run")
def test_patching_again_changes_the_backend():
    model, inputs = denoiser("sd")
    attnproc.patch(model, backend="hopper")
    with pytest.raises(dispatch.BackendRefused, match="hopper"):
        predict(model, inputs)
    attnproc.patch(model, backend="chunked")
    with no_sdpa():
        predict(model, inputs)


@pytest.mark.parametrize("name", FAMILIES)
def test_weights_and_saved_files_are_the_stock_ones(name, tmp_path):
    def saved(folder):
        pipe.save_pretrained(folder)
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    pipe, _ = pipeline(name)
    stock = saved(tmp_path / "stock")
    attnproc.patch(pipe)
    assert saved(tmp_path / "patched") == stock


def test_a_model_that_shares_the_processor_stays_stock():
    (patched, inputs), (other, _), shared = denoiser("sd"), denoiser("sd"), AttnProcessor2_0()
    patched.set_attn_processor(shared)
    other.set_attn_processor(shared)
    attnproc.patch(patched)
    assert type(shared) is AttnProcessor2_0
    with pytest.raises(AssertionError, match="was called"), no_sdpa():
        predict(other, inputs)


def test_processors_saved_while_patched_are_stock_after_unpatch():
    model, _ = denoiser("sd")
    attnproc.patch(model)
    model.fuse_qkv_projections()
    attnproc.unpatch(model)
    model.unfuse_qkv_projections()
    assert {type(processor) for processor in model.attn_processors.values()} == {AttnProcessor2_0}


def test_new_processors_can_be_made_from_the_type_of_ours():
    model, inputs = denoiser("sd")
    expected = predict(model, inputs)
    attnproc.patch(model)
    model.set_attn_processor({name: type(processor)() for name, processor in model.attn_processors.items()})
    with no_sdpa():
        assert_matches(predict(model, inputs), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_unpatched_by_itself(clone):
    model, _ = denoiser("sd35")
    attnproc.patch(model)
    other = clone(model)
    attnproc.unpatch(other)
    assert all(map(is_ours, model.attn_processors.values()))
    assert not any(map(is_ours, other.attn_processors.values()))


class UsersProcessor(AttnProcessor2_0):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return 2 * super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)


@pytest.mark.parametrize("way", WAYS_IN)
def test_a_users_processor_is_never_overwritten(way, recwarn):
    pipe, arguments = pipeline("sd")
    layer, users = pipe.unet.mid_block.attentions[0].transformer_blocks[0].attn1, UsersProcessor()
    layer.set_processor(users)
    expected = generate(pipe, arguments)

    report = WAYS_IN[way](pipe, "auto")
    assert layer.processor is users
    assert "UsersProcessor is defined outside diffusers" in str(report or [str(w.message) for w in recwarn])
    assert_matches(generate(pipe, arguments), expected)


def test_a_users_processor_replaces_ours():
    model, inputs = denoiser("sd")
    plain, users = predict(model, inputs), UsersProcessor()
    attnproc.patch(model)
    model.set_attn_processor(users)
    assert set(model.attn_processors.values()) == {users}
    assert_differs(predict(model, inputs), plain)


@pytest.mark.parametrize("order", ["before", "after"])
def test_slicing_slices_and_ending_it_returns_to_our_attention(order):
    pipe, arguments = pipeline("sd")
    expected = generate(pipe, arguments)
    steps = [pipe.enable_attention_slicing, lambda: attnproc.patch(pipe)]
    for step in steps if order == "before" else reversed(steps):
        step()
    assert {type(processor) for processor in pipe.unet.attn_processors.values()} == {SlicedAttnProcessor}
    assert_matches(generate(pipe, arguments), expected)

    pipe.disable_attention_slicing()
    assert all(map(is_ours, pipe.unet.attn_processors.values()))
    with no_sdpa():
        assert_matches(generate(pipe, arguments), expected)


def test_set_default_attn_processor_installs_the_default():
    model, inputs = denoiser("sd")
    expected = predict(model, inputs)
    attnproc.patch(model)
    model.set_default_attn_processor()
    assert {type(processor) for processor in model.attn_processors.values()} == {AttnProcessor}
    assert_matches(predict(model, inputs), expected)


@pytest.mark.filterwarnings("ignore:attnproc found nothing")
def test_a_diffusers_backend_of_the_users_choice_is_obeyed():
    model, inputs = denoiser("flux")
    with attention_backend("_native_math"):
        expected = predict(model, inputs)
        attnproc.patch(model)
        assert torch.equal(predict(model, inputs), expected)

    for block in (*model.transformer_blocks, *model.single_transformer_blocks):
        block.attn.set_attention_backend("_native_math")
    assert torch.equal(predict(model, inputs), expected)
    assert attnproc.patch(model).stock == {"diffusers' attention backend '_native_math' was chosen": 2}

    model.reset_attention_backend()
    with no_sdpa():
        assert_matches(predict(model, inputs), expected)


def test_other_torch_function_modes_do_not_lead_to_sdpa():
    model, inputs = denoiser("flux")
    attnproc.patch(model)
    with torch.device("cpu"), no_sdpa():
        assert predict(model, inputs).isfinite().all()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("way", WAYS_IN)
def test_a_backend_that_this_machine_cannot_run_is_warned_of(way):
    pipe, _ = pipeline("flux")
    with pytest.warns(UserWarning, match='cannot run backend="hopper" on this machine.*backend="auto"'):
        WAYS_IN[way](pipe, "hopper")


@pytest.mark.filterwarnings("error:attnproc")
@pytest.mark.parametrize(
    "name",
    [
        "auto",
        "chunked",
        pytest.param("triton", marks=pytest.mark.not_on_turing),
        pytest.param("mma", marks=pytest.mark.mma),
        pytest.param("hopper", marks=pytest.mark.hopper),
    ],
)
def test_a_backend_that_can_run_is_not_warned_of_while_the_model_is_still_on_the_cpu(name):
    pytest.importorskip("triton")
    assert attnproc.patch(denoiser("flux")[0], name).taken


def test_a_modular_pipeline_that_is_patched_too_early_is_told_what_comes_first():
    with pytest.warns(UserWarning, match="load_components"):
        assert not attnproc.patch(diffusers.FluxAutoBlocks().init_pipeline()).taken


def test_a_target_without_attention_is_reported():
    with pytest.warns(UserWarning, match="Linear holds no attention layer"):
        assert attnproc.patch(torch.nn.Linear(2, 2)).taken == 0


def test_attention_outside_diffusers_is_reported():
    class Mine(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    model = torch.nn.Sequential(Mine(), torch.nn.MultiheadAttention(8, 2), Attention(8))
    assert attnproc.patch(model).stock == {
        "Mine is defined outside diffusers": 1,
        "MultiheadAttention uses torch's own multi-head attention": 1,
    }
    assert type(model[0]) is Mine


@pytest.mark.parametrize("function", [attnproc.patch, attnproc.unpatch])
@pytest.mark.parametrize("target", [None, "org/model", diffusers.FluxPipeline, {}])
def test_a_wrong_target_is_named(function, target):
    with pytest.raises(TypeError, match="pipeline or a torch.nn.Module, not (NoneType|str|the class Flux|dict)"):
        function(target)


def test_an_unknown_backend_changes_nothing():
    model, _ = denoiser("sd")
    processors = model.attn_processors
    for attempt in (lambda: attnproc.patch(model, backend="flash"), lambda: EffAttnProcessor("flash")):
        with pytest.raises(ValueError, match="flash"):
            attempt()
    assert model.attn_processors == processors


def test_the_class_in_place_of_an_instance_changes_nothing():
    pipe, _ = pipeline("sd")
    processors = pipe.unet.attn_processors
    with pytest.raises(TypeError, match=r"EffAttnProcessor\(\)"):
        pipe.set_attn_processor(EffAttnProcessor)
    assert pipe.unet.attn_processors == processors
