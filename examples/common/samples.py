"""Which samples each step sees, and how they are cropped and mirrored.

All of it is a function of the seed and the step, so a resumed run has no random state to restore.
"""

import math
import random
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

# Of an image that would fill more crops than this, only the crop is scaled. That rounds a few pixels otherwise, so
# the usual shapes are scaled whole, and their checkpoints go on exactly.
MOST_CROPS = 16


class Sample(NamedTuple):
    path: Path
    caption: str
    weight: float = 1.0


class View(NamedTuple):
    """A sample as one step sees it."""

    sample: Sample
    flip: bool = False
    crop: tuple[float, float] = (0.5, 0.5)  # How far down and across, as fractions of the room there is.


class Picture(NamedTuple):
    view: View
    pixels: np.ndarray  # uint8, [height, width, 3] or [frames, height, width, 3]
    geometry: tuple[int, ...] = ()  # The file's height and width, and the crop's top and left. SDXL is told them.


Reader = Callable[[View], Picture]


def fit(image: Image.Image, height: int, width: int, view: View) -> Picture:
    """Scale the image until it just covers the size, then mirror and crop it."""
    scale = max(height / image.height, width / image.width)
    across, down = round(image.width * scale), round(image.height * scale)
    top, left = round((down - height) * view.crop[0]), round((across - width) * view.crop[1])
    start = across - width - left if view.flip else left
    box = start, top, start + width, top + height
    if across * down <= MOST_CROPS * width * height:
        cropped = image.resize((across, down), Image.Resampling.LANCZOS).crop(box)
    else:
        x, y = image.width / across, image.height / down
        source = box[0] * x, box[1] * y, min(box[2] * x, image.width), min(box[3] * y, image.height)
        cropped = image.resize((width, height), Image.Resampling.LANCZOS, source)
    pixels = np.array(ImageOps.mirror(cropped) if view.flip else cropped)
    return Picture(view, pixels, (image.height, image.width, top, left))


def count_steps(args: Namespace, samples: int, processes: int) -> tuple[int, int]:
    """The steps of an epoch, and of the run."""
    per_epoch = math.ceil(samples / (args.train_batch_size * args.gradient_accumulation_steps * processes))
    return per_epoch, args.max_train_steps or args.num_train_epochs * per_epoch


class Order:
    """The views of every step, for one process.

    Each place in a batch holds one sample of every group: with prior preservation, an instance and a class image.
    An epoch is one pass over the largest group, wrapped round to fill its last step.
    """

    def __init__(self, groups: Sequence[Sequence[Sample]], args: Namespace, process: int, processes: int) -> None:
        self.groups, self.args = groups, args
        share = args.train_batch_size * args.gradient_accumulation_steps
        self.own_places = range(process * share, (process + 1) * share)
        self.places_per_step = share * processes
        self.steps_per_epoch, self.steps = count_steps(args, max(map(len, groups)), processes)

    def after(self, steps_done: int) -> Iterator[list[View]]:
        for step in range(steps_done, self.steps):
            epoch, within = divmod(step, self.steps_per_epoch)
            if within == 0 or step == steps_done:
                shuffler = random.Random(f"{self.args.seed} {epoch}")
                shuffled = [shuffler.sample(group, len(group)) for group in self.groups]
            places = [within * self.places_per_step + place for place in self.own_places]
            yield [self.view(group[place % len(group)], epoch, place) for place in places for group in shuffled]

    def view(self, sample: Sample, epoch: int, place: int) -> View:
        name = sample.path.name.encode(errors="surrogatepass")  # A file's name need not be valid UTF-8.
        dice = random.Random(f"{self.args.seed} {epoch} {place} ".encode() + name)
        flip = self.args.random_flip and dice.random() < 0.5
        if self.args.center_crop:
            return View(sample, flip)
        if self.args.cache_latents:
            dice.seed(f"{self.args.seed} ".encode() + name)  # One crop a file, or nothing would be reused.
        return View(sample, flip, (dice.random(), dice.random()))
