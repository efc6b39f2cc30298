"""The bytes at a data:, file:// or http(s):// URL."""

import base64
import binascii
import ipaddress
import re
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from email.message import Message
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, unquote_to_bytes, urljoin, urlsplit

import numpy as np
import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from tpu_mm.config.options import Config
from tpu_mm.errors import MediaError
from tpu_mm.inputs.document_files import PageAddress

DEADLINE = 30  # seconds for a download, with all its redirects
MAX_BYTES = 256 * 2**20
MAX_REDIRECTS = 5
MAX_URL_LENGTH = 2**16
MAX_SAMPLING_RATE = 10**7
MAX_CHANNELS = 64

JPEG_LIST = b"data:video/jpeg;base64,"  # vLLM's form for a video's frames, with commas between them
# The header does not always end at the first comma: a recorder sends video/webm;codecs=vp8,opus;base64,
BASE64_HEADER = re.compile(r"(.{0,1000}?;\s*base64\s*),", re.IGNORECASE | re.DOTALL)
NAT64 = ipaddress.IPv6Network("64:ff9b::/96")


class RawAudioFormat(NamedTuple):
    wav_format_tag: int
    sample_bytes: int
    default_rate: int | None  # None if the MIME type must state one
    is_big_endian: bool = False


PCM = RawAudioFormat(wav_format_tag=1, sample_bytes=2, default_rate=24000)
A_LAW = RawAudioFormat(wav_format_tag=6, sample_bytes=1, default_rate=8000)
MU_LAW = RawAudioFormat(wav_format_tag=7, sample_bytes=1, default_rate=8000)
L16 = RawAudioFormat(wav_format_tag=1, sample_bytes=2, default_rate=None, is_big_endian=True)
RAW_AUDIO_FORMATS = {
    "audio/pcm": PCM,
    "audio/l16": L16,
    "audio/pcma": A_LAW,
    "audio/pcmu": MU_LAW,
    "audio/basic": MU_LAW,
}
RAW_AUDIO_PARAMETERS = ("rate", "channels")
IGNORED_PARAMETERS = ("", "base64", "charset", "name", "filename")  # these say nothing of the samples
CONTAINER_SIGNATURES = (b"RIFF", b"RF64", b".snd", b"FORM", b"OggS", b"fLaC", b"caff", b"\x1a\x45\xdf\xa3")
ID3_SIGNATURES = (b"ID3\x02\x00", b"ID3\x03\x00", b"ID3\x04\x00")


def read_url(url: str, name: str, config: Config) -> bytes:
    """The result can be decoded without the MIME type that it came with. `name` is for errors."""
    url = PageAddress.parse(url.strip()).file
    scheme = url[:8].partition(":")[0].lower()
    try:
        if scheme == "data":
            return _read_data_url(url)
        if len(url) > MAX_URL_LENGTH:
            raise ValueError(f"its URL has over {MAX_URL_LENGTH} characters; base64 must follow data:;base64,")
        if scheme == "file":
            return _read_file(unquote(urlsplit(url).path), config.allowed_local_media_path)
        return _download(url, config.allowed_media_domains)
    except (OSError, ValueError, HTTPException, urllib3.exceptions.HTTPError) as error:
        cause = str(getattr(error, "strerror", None) or error)
        raise MediaError(f"cannot read {name}: {cause[:200]}") from error


def decode_base64(data: bytes) -> bytes:
    """The text may have line breaks, lack its padding or be URL-safe."""
    data = b"".join(data.split()).rstrip(b"=")
    padding = b"=" * (-len(data) % 4)
    try:
        return base64.b64decode(data + padding, altchars=b"-_", validate=True)
    except binascii.Error as error:
        raise ValueError("its data URL is not valid base64") from error


def _read_data_url(url: str) -> bytes:
    if match := BASE64_HEADER.match(url):
        header = match[1]
        payload = url[match.end() :]
    else:
        header, _, payload = url.partition(",")
    data = unquote_to_bytes(payload)
    content_type = header.partition(":")[2]
    media_type, *parameters = [word.strip() for word in content_type.lower().split(";")]
    if "base64" not in parameters:
        return _wrap_raw_audio(data, content_type)
    if media_type == "video/jpeg" and b"," in data:
        return JPEG_LIST + data
    return _wrap_raw_audio(decode_base64(data), content_type)


def _read_file(path: str, allowed_folder: str | None) -> bytes:
    file = Path(path).resolve()
    if not allowed_folder or not file.is_relative_to(Path(allowed_folder).resolve()):
        raise ValueError(f"{path:.120} is not under --allowed-local-media-path")
    if not file.is_file() or file.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path:.120} is not a file of at most {MAX_BYTES >> 20} MiB")
    return file.read_bytes()


def _download(url: str, allowed_hosts: tuple[str, ...] | None) -> bytes:
    """Redirects are followed here, so that each one's host is checked."""
    deadline = time.monotonic() + DEADLINE
    for _ in range(MAX_REDIRECTS + 1):
        with _get(urlsplit(url), allowed_hosts, deadline) as response:
            if location := response.get_redirect_location():
                url = urljoin(url, location)
                continue
            if response.status != 200:
                raise ValueError(f"{urlsplit(url).hostname} answered {response.status}")
            return _wrap_raw_audio(_read_body(response), response.headers.get("Content-Type", ""))
    raise ValueError(f"its URL redirects more than {MAX_REDIRECTS} times")


def _read_body(response: urllib3.HTTPResponse) -> bytes:
    data = bytearray()
    for chunk in response.stream():
        data += chunk
        if len(data) + (response.length_remaining or 0) > MAX_BYTES:
            raise ValueError(f"its download is over the limit of {MAX_BYTES >> 20} MiB")
    return bytes(data)


@contextmanager
def _get(url: SplitResult, allowed_hosts: tuple[str, ...] | None, deadline: float) -> Iterator[urllib3.HTTPResponse]:
    """A socket's timeout starts again with every byte, so a timer shuts the connection down at the deadline."""
    timeout = max(deadline - time.monotonic(), 0.001)
    with closing(_checked_connection(url, allowed_hosts, timeout)) as connection:
        connection.connect()
        sock = connection.sock

        def shut_down() -> None:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(deadline - time.monotonic(), shut_down)
        timer.start()
        try:
            target = urllib3.util.parse_url(url.geturl()).request_uri
            host_and_port = url.netloc.rpartition("@")[2]
            headers = {"Host": host_and_port, "User-Agent": "tpu-mm"}
            connection.request("GET", target, headers=headers, preload_content=False)
            with connection.getresponse() as response:
                yield response
        finally:
            timer.cancel()
            if time.monotonic() >= deadline:  # a response that was shut down may look complete, but is not
                raise ValueError(f"its download took over {DEADLINE} s")


def _checked_connection(url: SplitResult, allowed_hosts: tuple[str, ...] | None, timeout: float) -> HTTPConnection:
    """It goes to the address that was checked and not to the host's name, since a second look-up could differ."""
    host = url.hostname
    if url.scheme not in ("http", "https") or not host:
        raise ValueError("its URL must start with https://, http://, data: or file://")
    is_listed = host in map(str.lower, allowed_hosts or ())
    if allowed_hosts is not None and not is_listed:
        raise ValueError(f"{host} is not in --allowed-media-domains")
    address = _resolve(host)
    if not is_listed and not _is_public(address):
        raise ValueError(f"{host} is not a public address; name it in --allowed-media-domains")
    if url.scheme == "http":
        return HTTPConnection(str(address), url.port or 80, timeout=timeout)
    return HTTPSConnection(str(address), url.port or 443, timeout=timeout, server_hostname=host)


def _resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    results = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    *_, socket_address = min(results)  # IPv4 sorts first
    return ipaddress.ip_address(socket_address[0])


def _is_public(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    """An IPv6 address that leads to an IPv4 address is judged by that one."""
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return _is_public(inner)
    return address.is_global and not address.is_multicast


def _wrap_raw_audio(data: bytes, content_type: str) -> bytes:
    """Gives bare samples a WAV header. Data of any other type, or with a header of its own, is returned as it is."""
    headers = Message()
    headers["Content-Type"] = content_type
    raw_format = RAW_AUDIO_FORMATS.get(headers.get_content_type())
    has_header = data.startswith(CONTAINER_SIGNATURES + ID3_SIGNATURES) or data[4:8] == b"ftyp"
    if not raw_format or has_header:
        return data
    _check_parameter_names(headers)
    rate = _int_parameter(headers, "rate", default=raw_format.default_rate, maximum=MAX_SAMPLING_RATE)
    num_channels = _int_parameter(headers, "channels", default=1, maximum=MAX_CHANNELS)
    frame_bytes = num_channels * raw_format.sample_bytes
    if len(data) % frame_bytes:
        raise ValueError(f"it is cut short: its {len(data)} bytes are not whole samples of {frame_bytes} bytes")
    if raw_format.is_big_endian:
        data = np.frombuffer(data, ">i2").astype("<i2").tobytes()
    bytes_per_second = rate * frame_bytes
    sample_bits = 8 * raw_format.sample_bytes
    fmt = struct.pack(
        "<HHIIHH", raw_format.wav_format_tag, num_channels, rate, bytes_per_second, frame_bytes, sample_bits
    )
    return _riff_chunk(b"RIFF", b"WAVE" + _riff_chunk(b"fmt ", fmt) + _riff_chunk(b"data", data))


def _check_parameter_names(headers: Message) -> None:
    """An unknown parameter may describe the samples, which would then be misread."""
    _, *parameters = headers.get_params([])
    for name, _ in parameters:
        if name.lower() not in RAW_AUDIO_PARAMETERS + IGNORED_PARAMETERS:
            raise ValueError(f"its MIME type has the unknown parameter {name:.40}; it takes only rate and channels")


def _int_parameter(headers: Message, name: str, default: int | None, maximum: int) -> int:
    value = str(headers.get_param(name, default))
    if not value.isdecimal() or not 1 <= int(value) <= maximum:
        raise ValueError(f"{name} in its MIME type must be a whole number from 1 to {maximum:,}")
    return int(value)


def _riff_chunk(name: bytes, content: bytes) -> bytes:
    return name + len(content).to_bytes(4, "little") + content
