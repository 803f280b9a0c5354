"""CogVideoX 2b, 5b and 1.5: predict the velocity at a uniformly drawn timestep, conditioned on T5."""

import torch
from PIL.Image import Image
from torch import Tensor

from examples.common.family import Family, Text, mean_square


class CogVideoX(Family):
    def embed(self, captions: list[str]) -> Text:
        length = self.denoiser.config.max_text_seq_length
        states, _ = self.pipe.encode_prompt(
            captions, do_classifier_free_guidance=False, max_sequence_length=length, device=self.device
        )
        return {"states": states}

    def losses(self, latents: Tensor, text: Text, geometry: Tensor) -> Tensor:
        args, config, scheduler = self.args, self.denoiser.config, self.pipe.scheduler
        latents = latents.transpose(1, 2)  # [batch, frames, channels, height, width]
        # 1.5 takes its frames in groups. The pipeline pads at the start too, and drops those frames afterwards.
        padding = -latents.shape[1] % (config.patch_size_t or 1)
        latents = torch.cat([latents[:, :1]] * padding + [latents], dim=1)
        rope = None
        if config.use_rotary_positional_embeddings:
            rope = self.pipe._prepare_rotary_positional_embeddings(
                args.height, args.width, latents.shape[1], self.device
            )

        timesteps = torch.randint(scheduler.config.num_train_timesteps, (len(latents),), device=self.device)
        noise = torch.randn_like(latents)
        noisy = scheduler.add_noise(latents, noise, timesteps)
        prediction = self.denoiser(noisy, text["states"], timesteps, image_rotary_emb=rope).sample
        return mean_square(prediction.float() - scheduler.get_velocity(latents, noise, timesteps))

    def generate(self, prompt: str, generator: torch.Generator) -> list[list[Image]]:
        args = self.args
        return self.pipe(
            [prompt] * args.num_validation_videos,
            height=args.height,
            width=args.width,
            num_frames=args.max_num_frames,
            num_inference_steps=args.num_inference_steps,
            max_sequence_length=self.denoiser.config.max_text_seq_length,
            generator=generator,
        ).frames
