"""Flux: rectified flow on latents packed 2 by 2, conditioned on T5, pooled CLIP and, in some models, guidance."""

from argparse import Namespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.common.family import Text
from examples.common.flags import ignore
from examples.dreambooth.families.flow import Flow


def _pack_gradient(layer: nn.Module, inputs: object, output: Tensor) -> None:
    """Give stock attention its gradient in the double blocks' layout. With two, cuDNN in torch 2.11 crashes."""
    if output.requires_grad:
        output.register_hook(Tensor.contiguous)


class Flux(Flow):
    clip_names = ("text_encoder",)
    defaults = Flow.defaults | {
        "weighting_scheme": "none",
        "precondition_outputs": 0,
        "max_sequence_length": 512,
        "guidance_scale": 3.5,
    }

    def __init__(self, args: Namespace, device: torch.device, **components: nn.Module) -> None:
        super().__init__(args, device, **components)
        if not self.denoiser.config.guidance_embeds:
            ignore(args, "on a model without guidance_embeds, such as FLUX.1-schnell", "guidance_scale")
        if args.attention == "stock":
            for block in self.denoiser.single_transformer_blocks:
                block.attn.register_forward_hook(_pack_gradient)

    def embed(self, captions: list[str]) -> Text:
        length = self.args.max_sequence_length
        states, pooled, _ = self.pipe.encode_prompt(captions, device=self.device, max_sequence_length=length)
        return {"states": states, "pooled": pooled}

    def predict(self, noisy: Tensor, sigmas: Tensor, text: Text) -> Tensor:
        packed = F.pixel_unshuffle(noisy, 2)
        batch, _, height, width = packed.shape
        guided = self.denoiser.config.guidance_embeds
        prediction = self.denoiser(
            packed.flatten(2).mT,
            text["states"],
            text["pooled"],
            timestep=sigmas,
            img_ids=self.pipe._prepare_latent_image_ids(batch, height, width, self.device, torch.float32),
            txt_ids=noisy.new_zeros(text["states"].shape[1], 3),
            guidance=torch.full_like(sigmas, self.args.guidance_scale) if guided else None,
        ).sample
        return F.pixel_shuffle(prediction.mT.unflatten(2, (height, width)), 2)
