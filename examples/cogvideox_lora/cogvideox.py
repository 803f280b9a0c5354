"""CogVideoX 2b, 5b and 1.5: predict the velocity at a uniformly drawn timestep, conditioned on T5."""

from argparse import Namespace

import torch
from PIL.Image import Image
from torch import Tensor, nn

from examples.common.family import Family, Text, mean_square
from examples.common.messages import say

# The 1.5 models' own size. The defaults of the flags are those of 2b and 5b.
SIZE_OF_1_5 = {"height": 768, "width": 1360, "max_num_frames": 81}


class CogVideoX(Family):
    task, prompt_flag = "text-to-video", "id_token"

    def __init__(self, args: Namespace, device: torch.device, **components: nn.Module) -> None:
        super().__init__(args, device, **components)
        if self.denoiser.config.patch_size_t and not args.given.issuperset(SIZE_OF_1_5):
            flags = " ".join(f"--{flag}={value}" for flag, value in SIZE_OF_1_5.items())
            size = f"{args.height} x {args.width} and {args.max_num_frames} frames"
            say(f"This run trains at {size}. For the size that CogVideoX 1.5 is made for, pass {flags}.")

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
