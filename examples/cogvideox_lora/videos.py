"""Reading and writing video files. A clip is decoded when it is needed, and not kept."""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, cast

import av
import numpy as np
from PIL import Image

from examples.cogvideox_lora.display import BT601, Display
from examples.common.messages import InputError, say
from examples.common.samples import Picture, View, fit

FRAME_GROUP = 8  # The VAE gives back the frames it was given only if there are 8k + 1 of them.
# PyAV 18, the last for Python 3.11, must be told to accept a title that is not UTF-8. Later ones have no such argument.
ANY_TITLE: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
# WebM keeps transparency beside the picture, where FFmpeg's own decoders do not look.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# In formats that may be cut and joined, such as MPEG-TS, FFmpeg too takes a gap of over 10 seconds for a new clock.
JOINABLE, LONGEST_GAP = cast(int, av.format.Flags.ts_discont.value), 10


@contextmanager
def open_video(path: Path) -> Iterator[av.container.InputContainer]:
    try:
        # Opened here, so that FFmpeg cannot read a name like "take:1.mp4" as a protocol.
        with path.open("rb") as file, av.open(file, "r", **ANY_TITLE) as container:
            if not container.streams.video:
                raise InputError(f"{path} has no video in it.")
            yield container
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{path} is not a readable video: {error.strerror}.") from error


def frames_of(container: av.container.InputContainer) -> Iterator[av.VideoFrame]:
    stream = container.streams.video[0]
    decoder = own = stream.codec_context
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and own.name in ALPHA_DECODERS:
        decoder = cast(av.VideoCodecContext, av.CodecContext.create(ALPHA_DECODERS[own.name], "r"))
        decoder.color_primaries, decoder.color_trc = own.color_primaries, own.color_trc
    for packet in container.demux(stream):
        yield from decoder.decode(packet)


def decode(path: Path) -> Iterator[tuple[float, av.VideoFrame]]:
    """Each frame with the second at which it plays. If its timestamp jumps or is missing, it follows the last one."""
    with open_video(path) as container:
        stream = container.streams.video[0]
        tick = stream.time_base or Fraction(0)
        longest = LONGEST_GAP if container.format.flags & JOINABLE else math.inf
        time = duration = shift = Fraction(0)
        for number, frame in enumerate(frames_of(container)):
            if frame.is_corrupt:  # The decoder has papered over it, and would go on.
                raise InputError(f"{path} is damaged at frame {number}.")
            # AVI stores no times of presentation, and FFmpeg's guesses at them are out of order for H.264.
            stamp = frame.dts if container.format.name == "avi" else frame.best_effort_timestamp
            if stamp is None:
                time += duration
            else:
                if number and not 0 < stamp * tick + shift - time <= longest:
                    shift = time + duration - stamp * tick
                time = stamp * tick + shift
            duration = frame.duration * tick or 1 / Fraction(stream.guessed_rate or 1)
            yield float(time), frame


def make_display(path: Path) -> Display:
    with open_video(path) as container:
        stream = container.streams.video[0]
        first = next(container.decode(stream))
        return Display(path, first, stream.sample_aspect_ratio or Fraction(1))


def choose_frames(path: Path, args: Namespace) -> list[int]:
    """The numbers of the frames that play the clip at --fps. Decodes as far as training will."""
    start, end = args.skip_frames_start, args.skip_frames_end
    times: list[float] = []
    for time, _ in decode(path):
        times.append(time)
        if len(times) > start + end and (times[-1 - end] - times[start]) * args.fps >= args.max_num_frames - 1:
            break
    usable = np.array(times[start : max(len(times) - end, 0)])
    # Containers round their timestamps, so a clip may seem to end a little before its last frame is due.
    available = min(int((usable[-1] - usable[0]) * args.fps + 0.25) + 1, args.max_num_frames) if len(usable) else 0
    if available < (least := min(FRAME_GROUP + 1, args.max_num_frames)):
        raise InputError(
            f"{path} is too short: it gives {available} frames at --fps {args.fps}, and {least} are needed."
        )
    count = available - (available - 1) % FRAME_GROUP
    if count < args.max_num_frames:
        say(f"{path} gives only {count} frames at --fps {args.fps}.")
    return [start + int(np.abs(usable - usable[0] - number / args.fps).argmin()) for number in range(count)]


class ClipReader:
    """Making one checks every file."""

    def __init__(self, paths: Iterable[Path], args: Namespace) -> None:
        self.args = args
        self.frames = {path: choose_frames(path, args) for path in paths}
        self.displays = {path: make_display(path) for path in self.frames}

    def __call__(self, view: View) -> Picture:
        args, path = self.args, view.sample.path
        uses = Counter(self.frames[path])  # A file slower than --fps repeats frames.
        pixels = []
        for number, (_, frame) in zip(range(max(uses) + 1), decode(path), strict=False):
            if uses[number]:
                image = self.displays[path](frame)
                if args.video_reshape_mode == "none":
                    image = image.resize((args.width, args.height), Image.Resampling.LANCZOS)
                pixels += [fit(image, args.height, args.width, view).pixels] * uses[number]
        return Picture(view, np.stack(pixels))


def write_video(path: Path, frames: Sequence[Image.Image], fps: int) -> None:
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", fps, width=frames[0].width, height=frames[0].height)
        stream.codec_context.colorspace = BT601  # What PyAV converts to. With no tag, HD would be shown as BT.709.
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
