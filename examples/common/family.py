"""What the loop needs from a kind of model. A subclass supplies the conditioning and the loss."""

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from diffusers import DiffusionPipeline
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor, nn

from examples.common.base_model import read_index, source
from examples.common.messages import InputError, explained, say
from examples.common.samples import Sample
from examples.common.unsupported import refuse_model

DTYPES = {"no": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

Text = dict[str, Tensor]


class Batch(NamedTuple):
    samples: list[Sample]
    moments: Tensor  # The VAE's means and log-variances. Every use draws new latents from them.
    geometry: Tensor
    text: Text | None  # None while text encoders are trained: they then run in the forward pass.


class Family(nn.Module, ABC):
    """A pipeline set up for training. Calling it gives a batch's loss, and its submodules are the trained models."""

    denoiser_name: ClassVar[str] = "transformer"
    clip_names: ClassVar[tuple[str, ...]] = ()
    lora_layers: ClassVar[tuple[str, ...]] = ("to_q", "to_k", "to_v", "to_out.0")
    task: ClassVar[str] = "text-to-image"
    prompt_flag: ClassVar[str] = "instance_prompt"  # The words that call up what was learnt, for the model card.
    normalised_latents: ClassVar[bool] = False  # Whether the pipeline applies a VAE's latents_mean and latents_std.
    float32_vae: ClassVar[bool] = False
    left_out: ClassVar[dict[str, Any]] = {}  # Arguments of from_pretrained that skip what training does not need.
    defaults: ClassVar[dict[str, Any]] = {}  # The flags that depend on the family, with their values if not given.

    def __init__(self, args: Namespace, device: torch.device, **components: nn.Module) -> None:
        super().__init__()
        self.args, self.device, self.replacements = args, device, components
        dtype = DTYPES[args.mixed_precision]
        trained = [self.denoiser_name, *(self.clip_names if args.train_text_encoder else ())]
        in_float32 = ([] if args.rank else trained) + (["vae"] if self.float32_vae else [])
        dtypes = {"default": dtype} | dict.fromkeys(in_float32, torch.float32)
        # A whole pipeline is saved with the parts that training leaves out. If one is broken, that must show now.
        skipped = {name: value for name, value in self.left_out.items() if args.rank or value is not None}
        self.pipe = self.load_pipeline(dtype=dtypes, **skipped)
        self.pipe.register_modules(**dict.fromkeys(self.left_out.keys() - skipped.keys()))
        self.pipe.set_progress_bar_config(leave=False)
        self.trained = nn.ModuleDict({name: getattr(self.pipe, name) for name in trained})
        self.parked: list[nn.Module] = []
        for model in self.models().values():
            model.requires_grad_(False).to(device)

        # Only the denoiser runs under autocast: T5 and the SDXL VAE overflow in float16.
        self.denoiser.forward = torch.autocast(device.type, dtype, dtype != torch.float32)(self.denoiser.forward)
        vae, decode = self.pipe.vae, self.pipe.vae.decode
        vae.decode = lambda latents, *rest, **options: decode(latents.to(vae.dtype), *rest, **options)
        if self.latent_statistics and not self.normalised_latents:
            say(f"{type(self.pipe).__name__} ignores its VAE's latents_mean and latents_std, so training does too.")

    @abstractmethod
    def embed(self, captions: list[str]) -> Text:
        """The text conditioning, each tensor with the batch first."""

    @abstractmethod
    def losses(self, latents: Tensor, text: Text, geometry: Tensor) -> Tensor:
        """One loss a sample, from scaled float32 latents."""

    @abstractmethod
    def generate(self, prompt: str, generator: torch.Generator) -> Any:
        """Run the pipeline at the size and text length of training."""

    def generate_many(self, prompt: str, generators: list[torch.Generator]) -> list[Any]:
        """One result a generator. A family whose pipeline can make them in one batch does so."""
        return [self.generate(prompt, generator) for generator in generators]

    def forward(self, batch: Batch) -> Tensor:
        vae = self.pipe.vae.config
        latents = DiagonalGaussianDistribution(batch.moments.float()).sample()
        if self.normalised_latents and self.latent_statistics:
            mean, deviation = (latents.new_tensor(values).view(-1, 1, 1) for values in self.latent_statistics)
            latents = (latents - mean) * vae.scaling_factor / deviation
        else:
            latents = (latents - (vae.shift_factor or 0.0)) * vae.scaling_factor
        text = batch.text or self.embed([sample.caption for sample in batch.samples])
        weights = latents.new_tensor([sample.weight for sample in batch.samples])
        return (weights * self.losses(latents, text, batch.geometry)).sum() / self.args.train_batch_size

    @property
    def denoiser(self) -> Any:
        return self.trained[self.denoiser_name]

    @property
    def latent_statistics(self) -> list[list[float]] | None:
        statistics = [self.pipe.vae.config.get(name) for name in ("latents_mean", "latents_std")]
        return None if None in statistics else statistics

    def models(self) -> dict[str, nn.Module]:
        return {name: part for name, part in self.pipe.components.items() if isinstance(part, nn.Module)}

    def load_pipeline(self, **options: Any) -> Any:
        args, name = self.args, self.args.pretrained_model_name_or_path
        with explained(f"Cannot load {name}"):
            return DiffusionPipeline.from_pretrained(
                name, variant=args.variant, **source(args), **self.replacements, **options
            )

    def park(self, model: nn.Module) -> None:
        """Move a model whose results are all cached off the device."""
        self.parked.append(model.cpu())

    @contextmanager
    def generating(self) -> Iterator[None]:
        for model in self.parked:
            model.to(self.device)
        self.eval()
        yield
        self.train()
        for model in self.parked:
            model.cpu()


def mean_square(error: Tensor) -> Tensor:
    return error.square().flatten(1).mean(1)


def choose_family(args: Namespace, families: dict[str, type[Family]]) -> type[Family]:
    """Read the kind of pipeline from the model's index, and load nothing else."""
    name, index = args.pretrained_model_name_or_path, read_index(args)
    refuse_model(name, index)
    pipeline = str(index.get("_class_name"))
    if pipeline not in families:
        raise InputError(f"{name} is a {pipeline}. This script trains {', '.join(families)}.")
    return families[pipeline]
