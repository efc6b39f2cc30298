"""Audio and video files, as PyAV's encoders write them."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
from PIL import Image

MATRICES = {1: "ITU709", 2: "ITU601", 9: "BT2020"}  # by a stream's colorspace
LOSSLESS = {"codec": "png", "pixels": "rgb24", "container": "mov"}


def image_file(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def animation_file(frames, kind, **options):
    first, *rest = map(Image.fromarray, frames)
    return image_file(first, kind, save_all=True, append_images=rest, **options)


def icc_profile(gamma, colourants=None):
    """For grey, or for RGB with these XYZ colourants. Its curve is a plain power."""

    def xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 2**16) for value in values))

    curve, white = b"curv\0\0\0\0" + struct.pack(">IH2x", 1, round(gamma * 256)), xyz([0.9642, 1, 0.8249])
    tags = {b"wtpt": white} if colourants else {b"wtpt": white, b"kTRC": curve}
    for channel, colourant in zip([b"r", b"g", b"b"], colourants or []):
        tags |= {channel + b"XYZ": xyz(colourant), channel + b"TRC": curve}
    table, place = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, content in tags.items():
        table, place = table + name + struct.pack(">II", place, len(content)), place + len(content)
    space = b"RGB " if colourants else b"GRAY"
    header = struct.pack(">I4xI4s4s4s12x4s28x", place, 0x02100000, b"mntr", space, b"XYZ ", b"acsp") + white[8:]
    return header.ljust(128, b"\0") + table + b"".join(tags.values())


def audio_file(samples, rate, container="wav", codec="pcm_f32le", **options):
    """`samples` is [samples] or [channels, samples]."""
    samples, data = np.atleast_2d(samples).astype(np.float32), io.BytesIO()
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
    with av.open(data, "w", container, container_options=options) as file:
        stream = file.add_stream(codec, rate, layout=layout)
        stream.bit_rate = 256_000
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode()])
    return data.getvalue()


def video_file(
    frames,
    fps=10,
    container="mp4",
    codec="libx264",
    pixels="yuv420p",
    times=None,
    end=None,
    turn=0,
    mirror=False,
    tags=None,
    sound=0,
    **options,
):
    """`times` is each frame's and `end` the last one's end, in seconds. `sound` is the seconds of a silent track.

    A player should turn it by `turn` degrees anticlockwise, and then `mirror` it. `tags` are set on the encoder.
    """
    data, tick = io.BytesIO(), Fraction(1, 1000) if times is not None else 1 / Fraction(fps)
    with av.open(data, "w", container, container_options=options) as file:
        stream = file.add_stream(codec, Fraction(fps))
        (stream.height, stream.width), stream.pix_fmt = frames[0].shape[:2], pixels
        stream.codec_context.time_base = tick
        for name, value in (tags or {}).items():
            setattr(stream.codec_context, name, value)
        if turn or mirror:
            stream.set_display_rotation(turn, hflip=mirror)
        track = file.add_stream("pcm_s16le", 8000, layout="mono") if sound else None
        packets = []
        for number, array in enumerate(frames):
            layout = "rgb48le" if array.dtype == np.uint16 else {3: "rgb24", 4: "rgba"}[array.shape[2]]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(array), layout)
            if tags:
                coding = {"dst_colorspace": MATRICES[stream.colorspace], "dst_color_range": stream.color_range or 1}
                frame = frame.reformat(format=pixels, **coding)
            frame.pts, frame.time_base = number if times is None else round(times[number] * 1000), tick
            packets += stream.encode(frame)
        packets += stream.encode()
        if end:
            last = max(packets, key=lambda packet: packet.pts)
            last.duration = round(end / last.time_base) - last.pts
        if track:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, round(8000 * sound)), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            packets += track.encode(silence)
        file.mux(packets)
    return data.getvalue()
