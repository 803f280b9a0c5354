"""Each family learns the right thing, and stock diffusers loads what it learnt."""

import inspect
import json
import shutil

import pytest
import torch
from diffusers import DDPMScheduler, DiffusionPipeline
from diffusers.training_utils import compute_snr

from examples.common.updates import Updater
from examples.dreambooth import make_sample

IMAGE_FAMILIES, VIDEO_FAMILIES = ["sd", "sdxl", "sd3", "flux"], ["2b", "5b", "1.5"]
LORA = {"rank": 4, "lora_alpha": 12, "learning_rate": 5e-3}


class Called(Exception):
    pass


def denoiser_inputs(family, action):
    """The arguments, by name, of the first call that `action` makes to the denoiser."""

    def stop(module, args, kwargs):
        raise Called(inspect.signature(type(module).forward).bind(module, *args, **kwargs).arguments)

    with family.denoiser.register_forward_pre_hook(stop, with_kwargs=True), pytest.raises(Called) as call:
        action()
    return call.value.args[0]


def generate(pipe, name, **options):
    size = {"height": 32, "width": 48, "num_frames": 9} if name in VIDEO_FAMILIES else {"height": 32, "width": 32}
    if name not in ("sd", "sdxl"):
        size["max_sequence_length"] = 48
    generator = torch.Generator().manual_seed(0)
    return pipe("a sks ball", num_inference_steps=2, output_type="latent", generator=generator, **size, **options)[0]


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {"train_text_encoder": True}) for name in IMAGE_FAMILIES]
    + [(name, {"train_text_encoder": True, **LORA}) for name in IMAGE_FAMILIES]
    + [(name, LORA) for name in VIDEO_FAMILIES]
    + [("sd", {"lora_layers": "attn2.to_v, conv1", "lora_dropout": 0.1, **LORA})]
    + [("sdxl", {"use_dora": True, "train_text_encoder": True, **LORA})]
    + [("sd3", {"use_dora": True, "lora_blocks": "0", **LORA})],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_loss_falls_and_stock_diffusers_reproduces_the_result(name, options, train, model, device, monkeypatch):
    accumulate, first = Updater.accumulate, {}
    monkeypatch.setattr(
        Updater, "accumulate", lambda self, _, batches: accumulate(self, 1, first.setdefault(0, batches))
    )
    run = train(name, max_train_steps=4, **options)
    losses = [figures["loss"] for figures in run.history]
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.995 * losses[0]

    with run.family.generating():
        trained = generate(run.family.pipe, name)
    pipe = DiffusionPipeline.from_pretrained(model(name)).to(device)
    untrained = generate(pipe, name)
    if "rank" in options:
        pipe.load_lora_weights(run.output)
    else:
        pipe = DiffusionPipeline.from_pretrained(run.output).to(device)
    assert (generate(pipe, name) - trained).norm() < 0.01 * (untrained - trained).norm()
    assert not [path for path in run.output.rglob("*") if path.is_file() and b"attnproc" in path.read_bytes()]


@pytest.mark.parametrize("name", IMAGE_FAMILIES + VIDEO_FAMILIES)
def test_training_conditions_the_denoiser_as_the_pipeline_does(name, train, tmp_path):
    options = {"max_sequence_length": 48} if name in ("sd3", "flux") else {}
    family, batch = (run := train(name, max_train_steps=1, **options)).family, run.batches[0]
    with family.generating():
        batch = batch._replace(text=family.embed(["a sks ball"]), geometry=batch.geometry.new_tensor([[32, 32, 0, 0]]))
        ours = denoiser_inputs(family, lambda: family(batch))
        guidance = {} if name == "flux" else {"guidance_scale": 1.0}
        stock = denoiser_inputs(family, lambda: generate(family.pipe, name, **guidance))
    noisy = "sample" if "sample" in stock else "hidden_states"
    assert ours[noisy].shape == stock[noisy].shape
    conditions = {key for key, value in stock.items() if isinstance(value, torch.Tensor) or value}
    conditions -= {"self", noisy, "timestep"}
    torch.testing.assert_close({k: ours[k] for k in conditions}, {k: stock[k] for k in conditions}, check_dtype=False)


def with_scheduler(model, folder, **config):
    shutil.copytree(model, folder)
    path = folder / "scheduler" / "scheduler_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def losses_with(family, latents, predict):
    """The family's losses when `predict(inputs by name)` replaces the denoiser."""
    signature = inspect.signature(type(family.denoiser).forward)

    class Output:
        def __init__(self, *args, **kwargs):
            self.sample = predict(signature.bind(None, *args, **kwargs).arguments)

    family.denoiser.forward = Output
    text = {key: torch.zeros(len(latents), 1, device=latents.device) for key in ("states", "pooled")}
    return family.losses(latents, text, latents.new_zeros(len(latents), 4))


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
def test_sd_target_and_min_snr_weight(prediction_type, train, model, tmp_path, device):
    folder = with_scheduler(model("sd"), tmp_path / "model", prediction_type=prediction_type)
    family = train("sd", pretrained_model_name_or_path=folder, max_train_steps=1, snr_gamma=5).family
    schedule = DDPMScheduler.from_config(family.pipe.scheduler.config)
    z, snr = torch.randn(64, 4, 4, 4, device=device), []

    def one_too_high(inputs):
        snr.append(compute_snr(schedule, inputs["timestep"]))
        signal = schedule.alphas_cumprod.to(device)[inputs["timestep"]].view(-1, 1, 1, 1)
        noise = (inputs["sample"] - signal.sqrt() * z) / (1 - signal).sqrt()
        return 1 + (noise if prediction_type == "epsilon" else signal.sqrt() * noise - (1 - signal).sqrt() * z)

    losses = losses_with(family, z, one_too_high)
    assert snr[0].min() < 5 < snr[0].max()
    torch.testing.assert_close(losses, snr[0].clamp(max=5) / (snr[0] + (prediction_type != "epsilon")))


@pytest.mark.parametrize(("name", "median", "power"), [("sd3", 0.75, 2), ("flux", 0.5, 0)])
def test_flow_target_noise_levels_and_weight(name, median, power, train, device):
    family = train(
        name, max_train_steps=1, validation_prompt="a", num_validation_images=1, num_inference_steps=2
    ).family
    z, sigmas = torch.randn(2000, 16, 4, 6, device=device), []
    packed = family.pipe._pack_latents(z, *z.shape) if name == "flux" else z

    def one_too_high(inputs):
        sigmas.append(inputs["timestep"] / (1000 if name == "sd3" else 1))
        return 1 + (inputs["hidden_states"] - packed) / sigmas[0].view(-1, *[1] * (packed.dim() - 1))

    torch.testing.assert_close(losses_with(family, z, one_too_high), sigmas[0] ** power, rtol=1e-4, atol=1e-6)
    assert sigmas[0].median().item() == pytest.approx(median, abs=0.03)


def test_cogvideox_target_and_leading_copy(train, device):
    family = train("1.5", max_train_steps=1).family
    latents = torch.randn(8, 16, 3, 4, 6, device=device)
    z = latents.transpose(1, 2)[:, [0, 0, 1, 2]]

    def one_too_high(inputs):
        signal = family.pipe.scheduler.alphas_cumprod.to(device)[inputs["timestep"]].view(-1, 1, 1, 1, 1).float()
        return 1 + (signal.sqrt() * inputs["hidden_states"] - z) / (1 - signal).sqrt()

    torch.testing.assert_close(losses_with(family, latents, one_too_high), torch.ones(8, device=device))


@pytest.mark.parametrize(("name", "shift", "scale"), [("sd", 0, 0.18215), ("sd3", 0.0609, 1.5305)])
def test_latents_are_the_shifted_and_scaled_sample(name, shift, scale, train):
    family, batch = (run := train(name, max_train_steps=1)).family, run.batches[0]
    mean = torch.randn_like(batch.moments.chunk(2, 1)[0])
    family.losses = lambda latents, *_: (latents - (mean - shift) * scale).abs().max()
    assert family(batch._replace(moments=torch.cat([mean, torch.full_like(mean, -30)], 1))) < 1e-5


@pytest.mark.parametrize("name", ["sdxl", "sd"])
def test_the_pipeline_undoes_the_normalisation_of_training(name, train, tmp_path, capsys):
    """Of these pipelines, only SDXL's applies a VAE's statistics."""
    make_sample.vae(latents_mean=[1, -2, 3, 0.5], latents_std=[2, 0.5, 4, 8]).save_pretrained(tmp_path / "vae")
    run = train(name, max_train_steps=1, rank=2, pretrained_vae_model_name_or_path=tmp_path / "vae")
    assert ("ignores its VAE's latents_mean" in capsys.readouterr().out) == (name == "sd")
    family, batch, seen = run.family, run.batches[0], []
    mean = torch.randn_like(batch.moments.chunk(2, 1)[0])
    family.losses = lambda latents, *_: seen.append(latents) or latents.sum()
    family(batch._replace(moments=torch.cat([mean, torch.full_like(mean, -30)], 1)))

    decode = family.pipe.vae.decode
    family.pipe.vae.decode = lambda latents, **options: seen.append(latents) or decode(latents, **options)
    with family.generating():
        size = {"height": 32, "width": 32, "num_inference_steps": 1}
        family.pipe("a ball", callback_on_step_end=lambda *_: {"latents": seen[0]}, **size)
    torch.testing.assert_close(seen[1], mean)


@pytest.mark.parametrize("name", [*IMAGE_FAMILIES, "5b"])
def test_attnproc_follows_stock(name, train, capsys):
    ours, stock = (train(name, rank=4, gradient_checkpointing=True, attention=whose) for whose in ("attnproc", "stock"))
    for key in ("loss", "grad_norm"):
        assert [step[key] for step in ours.history] == pytest.approx([step[key] for step in stock.history], rel=2e-3)
    log, bar = capsys.readouterr()
    assert "Attention: stock." in log and "Attention: attnproc, backend " in log and "backend none" not in log
    assert f"loss {ours.history[-1]['loss']:.4f}, " in bar and " s a step, peak " in bar
