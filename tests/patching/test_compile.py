"""torch.compile captures patched models whole, and no more often than stock ones."""

import pytest
import torch
from diffusers.models.attention_processor import Attention, IPAdapterAttnProcessor2_0
from diffusers.models.transformers.transformer_bria import BriaAttention
from torch._dynamo.testing import CompileCounter

import attnproc
from tests.common import assert_matches, denoiser_of, wan_vae
from tests.pipelines import FAMILIES, denoiser, generate, pipeline, predict


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Recorder(CompileCounter):
    """A compiler backend that runs the captured graphs as they are, and remembers what they call."""

    def __init__(self):
        super().__init__()
        self.targets = set()

    def __call__(self, graph, inputs):
        self.targets |= {str(node.target) for module in graph.modules() for node in module.graph.nodes}
        return super().__call__(graph, inputs)

    def assert_ours(self):
        assert any("attnproc" in target for target in self.targets)
        assert not any("scaled_dot_product" in target for target in self.targets)


def compile_model(model, by_block, **options):
    blocks = [module for module in model.modules() if type(module).__name__.endswith(("TransformerBlock", "XBlock"))]
    for module in blocks if by_block else [model]:
        module.compile(fullgraph=True, **options)


def output_and_gradients(model, inputs):
    out = predict(model, inputs)
    return out, torch.autograd.grad(out.square().mean(), list(model.parameters()), allow_unused=True)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["inference", "checkpointing"])
@pytest.mark.parametrize("by_block", [False, True], ids=["whole", "by_block"])
@pytest.mark.parametrize("name", FAMILIES)
def test_no_graph_break(name, by_block, checkpointing, device):
    model, inputs = denoiser(name, device=device)
    if checkpointing:
        model.enable_gradient_checkpointing()
    run = output_and_gradients if checkpointing else torch.no_grad()(predict)
    expected, recorder = run(model, inputs), Recorder()
    attnproc.patch(model)
    compile_model(model, by_block, backend=recorder)
    assert_matches(run(model, inputs), expected)
    recorder.assert_ours()


@pytest.mark.parametrize("name", ["sd35", "flux"])
@pytest.mark.slow
def test_both_passes_are_traced_ahead_of_time(name, backend, device):
    model, inputs = denoiser(name, batch=1, device=device)
    model.enable_gradient_checkpointing()
    expected = output_and_gradients(model, inputs)
    attnproc.patch(model, backend)
    compile_model(model, by_block=False, backend="aot_eager")
    assert_matches(output_and_gradients(model, inputs), expected)


@pytest.mark.usefixtures("without_gradients")
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow
def test_new_resolutions_recompile_no_more_often_than_stock(name, device):
    def compilations(patched):
        torch.compiler.reset()
        model, counter = denoiser(name, size=8, device=device)[0], CompileCounter()
        if patched:
            attnproc.patch(model)
        compile_model(model, by_block=True, backend=counter)
        for size in (4, 6, 8):
            predict(model, denoiser(name, size=size, device=device)[1])
        return counter.frame_count

    assert 0 < compilations(patched=True) <= compilations(patched=False)


@pytest.mark.usefixtures("without_gradients")
@pytest.mark.parametrize("name", ["sd3", "flux"])
def test_twins_are_captured_when_patched_after_compiling(name, device):
    model, inputs = denoiser(name, device=device)
    model.fuse_qkv_projections()  # SD3 then has no fused processor.
    recorder = Recorder()
    compile_model(model, by_block=True, backend=recorder)
    expected = predict(model, inputs)
    attnproc.patch(model)
    recorder.targets.clear()
    assert_matches(predict(model, inputs), expected)
    recorder.assert_ours()
    attnproc.unpatch(model)
    assert torch.equal(predict(model, inputs), expected)


@pytest.mark.usefixtures("without_gradients")
def test_twins_of_every_kind_are_captured(device):
    def random(*shape):
        return torch.randn(shape, device=device)

    with_weights = Attention(16, 16, 2, dim_head=8, processor=IPAdapterAttnProcessor2_0(16, 16))
    layers = {
        wan_vae()[0].encoder.mid_block.attentions[0]: [random(1, 8, 1, 3, 3)],
        BriaAttention(16, heads=2, dim_head=8, pre_only=True): [random(2, 5, 16)],
        with_weights: [random(2, 5, 16), (random(2, 3, 16), [random(2, 4, 16)])],
    }
    for layer, inputs in layers.items():
        expected, recorder = layer.to(device)(*inputs), Recorder()
        attnproc.patch(layer)
        assert_matches(torch.compile(layer, fullgraph=True, backend=recorder)(*inputs), expected)
        recorder.assert_ours()


def test_a_compiled_denoiser_is_captured_whole_inside_its_pipeline(device):
    """The pipeline passes a dict that the model then changes, after which Dynamo reads no stored mapping proxy."""
    pipe, arguments = pipeline("flux", device=device)
    expected, recorder = generate(pipe, arguments), Recorder()
    attnproc.patch(pipe)
    compile_model(denoiser_of(pipe), by_block=False, backend=recorder)
    assert_matches(generate(pipe, arguments), expected)
    recorder.assert_ours()
