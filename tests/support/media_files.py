"""Audio and video files, as PyAV's encoders write them."""

import io
from fractions import Fraction

import av
import numpy as np

LOSSLESS = {"codec": "png", "pixels": "rgb24", "container": "mov"}


def image_file(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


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


def video_file(frames, fps=10, container="mp4", codec="libx264", pixels="yuv420p", times=None, turn=0, **options):
    """`times` is each frame's, in seconds. `turn` is the degrees anticlockwise that a player should turn it by."""
    data, tick = io.BytesIO(), Fraction(1, 1000) if times is not None else 1 / Fraction(fps)
    with av.open(data, "w", container, container_options=options) as file:
        stream = file.add_stream(codec, Fraction(fps))
        (stream.height, stream.width), stream.pix_fmt = frames[0].shape[:2], pixels
        stream.codec_context.time_base = tick
        if turn:
            stream.set_display_rotation(turn)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = number if times is None else round(times[number] * 1000), tick
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return data.getvalue()
