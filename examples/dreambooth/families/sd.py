"""Stable Diffusion 1.x and 2.x: predict the noise or the velocity at a uniformly drawn timestep."""

from functools import cached_property
from typing import Any, ClassVar

import torch
from diffusers import DDPMScheduler
from PIL.Image import Image
from torch import Tensor

from examples.common.family import Family, Text, mean_square
from examples.common.messages import InputError

NOISE_OFFSET = 0.1


class SD(Family):
    denoiser_name = "unet"
    clip_names: ClassVar[tuple[str, ...]] = ("text_encoder",)
    # The checker would turn some class images black. The saved pipeline still has it.
    left_out = {"safety_checker": None, "requires_safety_checker": False}
    defaults = {"resolution": 512, "snr_gamma": None, "offset_noise": False}

    @cached_property
    def schedule(self) -> Any:
        config = self.pipe.scheduler.config
        if "beta_schedule" not in config or config.prediction_type not in ("epsilon", "v_prediction"):
            raise InputError(f"A model with a {type(self.pipe.scheduler).__name__} like this one is not supported.")
        return DDPMScheduler.from_config(config)

    def embed(self, captions: list[str]) -> Text:
        states, _ = self.pipe.encode_prompt(captions, self.device, 1, do_classifier_free_guidance=False)
        return {"states": states}

    def predict(self, noisy: Tensor, timesteps: Tensor, text: Text, geometry: Tensor) -> Tensor:
        return self.denoiser(noisy, timesteps, text["states"]).sample

    def losses(self, latents: Tensor, text: Text, geometry: Tensor) -> Tensor:
        schedule = self.schedule
        timesteps = torch.randint(schedule.config.num_train_timesteps, (len(latents),), device=self.device)
        noise = torch.randn_like(latents)
        if self.args.offset_noise:
            noise += NOISE_OFFSET * torch.randn_like(latents[:, :, :1, :1])
        predicts_velocity = schedule.config.prediction_type == "v_prediction"
        target = schedule.get_velocity(latents, noise, timesteps) if predicts_velocity else noise
        prediction = self.predict(schedule.add_noise(latents, noise, timesteps), timesteps, text, geometry)
        losses = mean_square(prediction.float() - target)
        if (gamma := self.args.snr_gamma) is None:
            return losses
        signal = schedule.alphas_cumprod.to(self.device)[timesteps]
        snr = signal / (1 - signal)
        # min(snr, gamma) / snr, written so that a last timestep with no signal does not give 0 / 0.
        return losses * (snr.clamp(max=gamma) / (snr + 1) if predicts_velocity else (gamma / snr).clamp(max=1))

    def generate(self, prompt: str, generator: torch.Generator) -> Image:
        return self.generate_many(prompt, [generator])[0]

    def generate_many(self, prompt: str, generators: list[torch.Generator]) -> list[Image]:
        size, steps, prompts = self.args.resolution, self.args.num_inference_steps, [prompt] * len(generators)
        return self.pipe(prompts, height=size, width=size, num_inference_steps=steps, generator=generators).images
