"""Bare samples, which only their MIME type describes -> a WAV file, which describes itself."""

import struct
from email.message import Message
from typing import NamedTuple


class Encoding(NamedTuple):
    wav_format: int
    sample_bytes: int
    usual_rate: int


PCM, A_LAW, MU_LAW = Encoding(1, 2, 24000), Encoding(6, 1, 8000), Encoding(7, 1, 8000)
ENCODINGS = {"audio/pcm": PCM, "audio/pcma": A_LAW, "audio/pcmu": MU_LAW, "audio/basic": MU_LAW}
SIGNATURES = (b"RIFF", b"RF64", b".snd", b"FORM", b"OggS", b"fLaC", b"caff", b"\x1a\x45\xdf\xa3")
ID3_SIGNATURES = (b"ID3\x02\x00", b"ID3\x03\x00", b"ID3\x04\x00")
MOST_RATE, MOST_CHANNELS = 10**7, 64


def with_header(data: bytes, content_type: str) -> bytes:
    """Data of any other type, or with a header of its own, is returned as it is."""
    parsed = Message()
    parsed["Content-Type"] = content_type
    encoding = ENCODINGS.get(parsed.get_content_type())
    if not encoding or data.startswith(SIGNATURES + ID3_SIGNATURES) or data[4:8] == b"ftyp":
        return data
    rate = _parameter(parsed, "rate", encoding.usual_rate, MOST_RATE)
    channels = _parameter(parsed, "channels", 1, MOST_CHANNELS)
    block = channels * encoding.sample_bytes
    if len(data) % block:
        raise ValueError(f"it is cut short: its {len(data)} bytes are not whole samples of {block} bytes")
    layout = struct.pack("<HHIIHH", encoding.wav_format, channels, rate, rate * block, block, 8 * encoding.sample_bytes)
    return _chunk(b"RIFF", b"WAVE" + _chunk(b"fmt ", layout) + _chunk(b"data", data))


def _parameter(parsed: Message, name: str, usual: int, most: int) -> int:
    value = str(parsed.get_param(name, usual))
    if not value.isdecimal() or not 1 <= int(value) <= most:
        raise ValueError(f"{name} in its MIME type must be a whole number from 1 to {most:,}")
    return int(value)


def _chunk(name: bytes, content: bytes) -> bytes:
    return name + len(content).to_bytes(4, "little") + content
