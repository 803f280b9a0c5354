"""A clip's frames as a player shows them: in BT.709 colours, on white, with square pixels, the right way round."""

import struct
import threading
from fractions import Fraction
from pathlib import Path

import av
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, VideoReformatter
from PIL import Image, ImageOps

from examples.common.messages import say

HDR = {ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67}
OTHER_CURVES = {*HDR, ColorTrc.LINEAR, ColorTrc.LOG, ColorTrc.LOG_SQRT, ColorTrc.SMPTE428}
WIDE_GAMUTS = {
    ColorPrimaries.BT470M,
    ColorPrimaries.FILM,
    ColorPrimaries.BT2020,
    ColorPrimaries.SMPTE428,
    ColorPrimaries.SMPTE431,
    ColorPrimaries.SMPTE432,
}
UNTAGGED, BT601 = 2, 6  # Values of a frame's or a stream's `colorspace`. PyAV's `Colorspace` has other numbers.


class _Converter(threading.local):
    """FFmpeg takes seconds to build the table for a change of gamut, and a reformatter keeps its last one."""

    def __init__(self) -> None:
        self.reformat = VideoReformatter().reformat


_CONVERTER = _Converter()


class Display:
    """Shows the frames of one clip. What it cannot honour, it says once."""

    def __init__(self, path: Path, first: av.VideoFrame, pixel_shape: Fraction) -> None:
        self.path = path
        self.said: set[str] = set()
        self.pixel_shape, self.rotation, self.mirrored = pixel_shape, first.rotation, False
        if (matrix := first.side_data.get("DISPLAYMATRIX")) is not None:
            a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
            self.mirrored = a * d < b * c
        if first.side_data.get("ICC_PROFILE") is not None:
            self.notify("has a colour profile, which PyAV cannot apply")

    def __call__(self, frame: av.VideoFrame) -> Image.Image:
        if frame.interlaced_frame:
            self.notify("is interlaced, and is trained with both fields in each frame")
        image = self.in_bt709(frame)
        if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
            # Any matrix gives the same alpha, and FFmpeg may not know the clip's own.
            alpha = frame.to_ndarray(format="rgba", src_colorspace=Colorspace.ITU709)[..., 3]
            image = Image.composite(image, Image.new("RGB", image.size, "white"), Image.fromarray(alpha))
        if self.pixel_shape != 1:
            image = image.resize(
                (max(round(image.width * self.pixel_shape), 1), image.height), Image.Resampling.LANCZOS
            )
        # The rotation says where the x axis goes. What is left of a mirror is the direction of the y axis.
        return (ImageOps.flip(image) if self.mirrored else image).rotate(self.rotation, expand=True)

    def in_bt709(self, frame: av.VideoFrame) -> Image.Image:
        # Where a clip names no matrix, FFmpeg takes BT.601. Players take BT.709 for HD, and this is mpv's test for HD.
        hd = frame.width >= 1280 or frame.height > 576
        matrix = Colorspace.ITU709 if hd and frame.colorspace == UNTAGGED else None
        try:
            if frame.color_trc not in OTHER_CURVES and frame.color_primaries not in WIDE_GAMUTS:
                return frame.to_image(src_colorspace=matrix)
            curve = ColorTrc.BT709 if frame.color_trc in {*OTHER_CURVES, ColorTrc.UNSPECIFIED} else frame.color_trc
            converted = _CONVERTER.reformat(
                frame,
                format="rgb24",
                src_colorspace=matrix,
                dst_color_trc=curve,
                dst_color_primaries=ColorPrimaries.BT709,
            )
        except av.FFmpegError:
            self.notify("has colours that PyAV cannot convert, and is read as BT.709")
            return frame.to_image(src_colorspace=Colorspace.ITU709)
        if frame.color_trc in HDR:
            self.notify("is HDR, and is converted to SDR, where all that is brighter than white is white")
        return converted.to_image()

    def notify(self, notice: str) -> None:
        if notice not in self.said:
            self.said.add(notice)
            say(f"{self.path} {notice}.")
