"""From views to batches on the device, with a cache on disk for whatever frozen encoders give."""

import io
import tempfile
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from examples.common.family import Batch, Family, Text
from examples.common.samples import Order, Picture, Reader, View


class Encoded(NamedTuple):
    """A view as a batch of one."""

    view: View
    moments: Tensor
    geometry: Tensor


class DiskCache:
    """Tensors in a nameless file: they take no memory, and not even a killed run leaves them behind."""

    def __init__(self, folder: Path) -> None:
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, discard, self.file)
        self.extents: dict[Hashable, tuple[int, int]] = {}

    def __setitem__(self, key: Hashable, value: Any) -> None:
        data = io.BytesIO()
        torch.save(value, data)
        self.extents[key] = self.file.seek(0, io.SEEK_END), self.file.write(data.getbuffer())

    def __getitem__(self, key: Hashable) -> Any:
        start, size = self.extents[key]
        self.file.seek(start)
        return torch.load(io.BytesIO(self.file.read(size)))


def discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing writes the buffer out, which fails again on a full disk.
        file.close()


def feed(family: Family, read: Reader, order: Order, steps_done: int) -> Iterator[list[Batch]]:
    """Fill the cache, and return the batches of each remaining step."""
    args = family.args
    cache = DiskCache(args.output_dir)
    if not args.train_text_encoder:
        cache_text(family, cache, {sample.caption for group in order.groups for sample in group})
    if args.cache_latents:
        cache_latents(family, cache, read, list({view for views in order.after(steps_done) for view in views}))
        steps: Iterable[list[Encoded]] = (
            [Encoded(view, *cache[view]) for view in views] for views in order.after(steps_done)
        )
    else:
        steps = encode(family, read, order.after(steps_done))
    size, texts = args.train_batch_size * len(order.groups), None if args.train_text_encoder else cache
    return ([collate(step[start : start + size], texts) for start in range(0, len(step), size)] for step in steps)


@torch.no_grad()
def cache_text(family: Family, cache: DiskCache, captions: set[str]) -> None:
    for caption in tqdm(captions, "Encoding captions", leave=False):
        cache[caption] = family.embed([caption])
    for name, model in family.models().items():
        if name.startswith("text_encoder"):
            family.park(model)


def cache_latents(family: Family, cache: DiskCache, read: Reader, views: list[View]) -> None:
    encoded = encode(family, read, ([view] for view in views))
    for ((view, *tensors),) in tqdm(encoded, "Caching latents", len(views), leave=False):
        cache[view] = tensors
    family.park(family.pipe.vae)


def encode(family: Family, read: Reader, steps: Iterable[list[View]]) -> Iterator[list[Encoded]]:
    vae = family.pipe.vae

    @torch.no_grad()
    def encode_one(picture: Picture) -> Encoded:
        pixels = torch.from_numpy(picture.pixels).to(family.device).movedim(-1, 0)[None].contiguous()
        moments = vae.encode((pixels / 127.5 - 1).to(vae.dtype)).latent_dist.parameters
        return Encoded(picture.view, moments, torch.tensor([picture.geometry], device=family.device))

    for pictures in read_ahead(read, steps, family.args.dataloader_num_workers):
        yield [encode_one(picture) for picture in pictures]


def read_ahead(read: Reader, steps: Iterable[list[View]], workers: int) -> Iterator[Iterator[Picture]]:
    """Threads, not a DataLoader's processes: Pillow and PyAV release the GIL, and a forked decoder can deadlock."""
    ahead: deque[Iterator[Picture]] = deque()
    with ThreadPoolExecutor(max(workers, 1)) as pool:
        for views in steps:
            ahead.append(pool.map(read, views))
            if len(ahead) > workers:
                yield ahead.popleft()
        yield from ahead


def collate(encoded: list[Encoded], cache: DiskCache | None) -> Batch:
    views, moments, geometry = zip(*encoded, strict=True)
    samples = [view.sample for view in views]
    # Clips may differ in length. The video VAE is causal, so the start of the latents encodes the start of the clip.
    shortest = min(one.shape[2] for one in moments)
    text: Text | None = None
    if cache:
        texts = [cache[sample.caption] for sample in samples]
        text = {name: torch.cat([one[name] for one in texts]) for name in texts[0]}
    return Batch(samples, torch.cat([one[:, :, :shortest] for one in moments]), torch.cat(geometry), text)
