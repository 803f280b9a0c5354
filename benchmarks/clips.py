"""Trained attention at a video's length, as a proxy for a video model's.

DINOv2-small (Meta, Apache 2.0) looks at each frame of a pan over one of scikit-image's photos, and the frames' q, k
and v are joined into one sequence. A query then finds its neighbours, and its match in every other frame.
"""

import os
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

MODEL = os.environ.get("ATTNPROC_DINO", "facebook/dinov2-small")
"""On a machine with no network, name a copy's folder in that variable."""
PATCH, DOWN, ACROSS, GRAIN = 14, 100, 330, 0.05

Layer = tuple[Tensor, Tensor, Tensor]


class Clip(NamedTuple):
    photo: str = "astronaut"
    frames: int = 32
    side: int = 32  # in tokens

    @property
    def tokens(self) -> int:
        return self.frames * self.side**2

    @torch.no_grad()
    def layers(self, device: torch.device) -> list[Layer]:
        """Twelve of them, each float32 [1, tokens, 6, 64]."""
        from skimage import data
        from transformers import AutoModel

        size = self.side * PATCH
        photo = torch.tensor(getattr(data, self.photo)()).movedim(2, 0)[None] / 255
        scene = F.interpolate(photo, (size + DOWN, size + ACROSS), mode="bicubic")[0]
        offsets = ((DOWN * frame // self.frames, ACROSS * frame // self.frames) for frame in range(self.frames))
        frames = torch.stack([scene.narrow(1, y, size).narrow(2, x, size) for y, x in offsets])
        frames += GRAIN * torch.randn(frames.shape, generator=torch.Generator().manual_seed(0))
        network = AutoModel.from_pretrained(MODEL, attn_implementation="sdpa").to(device).float()
        with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as sdpa:
            network(((frames - 0.45) / 0.226).to(device))
        calls = ([x.transpose(1, 2)[:, 1:].flatten(0, 1)[None] for x in call.args[:3]] for call in sdpa.call_args_list)
        return [(q, k, v) for q, k, v in calls]  # Without each frame's class token.

    def plain(self, layer: Layer) -> Layer:
        return layer

    def widened(self, layer: Layer) -> Layer:
        """The same attention, turned into 128 channels so that none is zero."""
        q, k, v = layer
        turn = torch.linalg.qr(torch.randn(128, 64, generator=torch.Generator().manual_seed(0))).Q.T.to(q.device)
        return 2**0.25 * q @ turn, 2**0.25 * k @ turn, v @ turn

    def rotated(self, layer: Layer) -> Layer:
        """With a rotary embedding over frame, row and column. The model never saw one, and it scatters like tokens."""
        q, k, v = layer
        places = torch.cartesian_prod(*(torch.arange(n, device=q.device) for n in (self.frames, self.side, self.side)))
        angles = F.pad((places[..., None] * 1e4 ** (-torch.arange(10, device=q.device) / 10)).flatten(1), (0, 2))
        turns = torch.polar(torch.ones_like(angles), angles)[:, None]
        q, k = (torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turns).flatten(3) for x in (q, k))
        return q, k, v
