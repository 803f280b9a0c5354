"""Rectified flow, the objective of SD3 and Flux: from x = (1 - sigma) z + sigma noise, predict noise - z."""

from abc import abstractmethod

import torch
from diffusers.training_utils import compute_density_for_timestep_sampling, compute_loss_weighting_for_sd3
from PIL.Image import Image
from torch import Tensor

from examples.common.family import Family, Text, mean_square

MODE_SCALE = 1.29  # For --weighting_scheme mode, as in diffusers' scripts.


class Flow(Family):
    float32_vae = True
    lora_layers = (*Family.lora_layers, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
    defaults = {"resolution": 512, "logit_mean": 0.0, "logit_std": 1.0}

    @property
    def shift(self) -> float:
        """How far the noise levels of training lean towards pure noise. 1 leaves them as they are drawn."""
        return 1.0

    @abstractmethod
    def predict(self, noisy: Tensor, sigmas: Tensor, text: Text) -> Tensor: ...

    def losses(self, latents: Tensor, text: Text, geometry: Tensor) -> Tensor:
        args, levels = self.args, self.pipe.scheduler.config.num_train_timesteps
        drawn = compute_density_for_timestep_sampling(
            args.weighting_scheme, len(latents), args.logit_mean, args.logit_std, MODE_SCALE, self.device
        )
        # Not read from the scheduler, whose sigmas change whenever the pipeline generates.
        sigmas = 1 - (drawn * levels).floor().clamp(0, levels - 1) / levels
        sigmas = self.shift * sigmas / (1 + (self.shift - 1) * sigmas)
        noise = torch.randn_like(latents)
        prediction = self.predict(torch.lerp(latents, noise, sigmas.view(-1, 1, 1, 1)), sigmas, text)
        weights = compute_loss_weighting_for_sd3(args.weighting_scheme, sigmas)
        if args.precondition_outputs:
            weights = weights * sigmas**2  # The error of the clean latents that the prediction implies.
        return weights * mean_square(prediction.float() - (noise - latents))

    def generate(self, prompt: str, generator: torch.Generator) -> Image:
        return self.generate_many(prompt, [generator])[0]

    def generate_many(self, prompt: str, generators: list[torch.Generator]) -> list[Image]:
        args = self.args
        return self.pipe(
            [prompt] * len(generators),
            height=args.resolution,
            width=args.resolution,
            num_inference_steps=args.num_inference_steps,
            max_sequence_length=args.max_sequence_length,
            generator=generators,
        ).images
