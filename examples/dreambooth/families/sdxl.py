"""SDXL: the loss of Stable Diffusion, conditioned on two CLIP encoders and on each image's size and crop."""

import torch
from torch import Tensor

from examples.common.family import Text
from examples.dreambooth.families.sd import SD


class SDXL(SD):
    clip_names = ("text_encoder", "text_encoder_2")
    float32_vae = True
    normalised_latents = True
    left_out = {}
    defaults = SD.defaults | {"resolution": 1024, "output_kohya_format": False}

    def embed(self, captions: list[str]) -> Text:
        states, _, pooled, _ = self.pipe.encode_prompt(captions, device=self.device, do_classifier_free_guidance=False)
        return {"states": states, "pooled": pooled}

    def predict(self, noisy: Tensor, timesteps: Tensor, text: Text, geometry: Tensor) -> Tensor:
        time_ids = torch.cat([geometry, geometry.new_full((len(noisy), 2), self.args.resolution)], dim=1)
        added = {"text_embeds": text["pooled"], "time_ids": time_ids}
        return self.denoiser(noisy, timesteps, text["states"], added_cond_kwargs=added).sample
