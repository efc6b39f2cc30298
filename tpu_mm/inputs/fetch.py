"""The bytes at a URL."""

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

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from tpu_mm.config.options import Config
from tpu_mm.errors import RequestError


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


DEADLINE = 30  # seconds
MAX_BYTES = 256 * 2**20
MAX_REDIRECTS = 5
MAX_URL = 2**16
JPEG_LIST = b"data:video/jpeg;base64,"  # vLLM's form for a video's frames, with commas between them
NAT64 = ipaddress.IPv6Network("64:ff9b::/96")


def read_url(url: str, name: str, config: Config) -> bytes:
    """The bytes say what they are, with no need of the MIME type that they came with."""
    try:
        url = url.strip()
        if (scheme := url[:8].partition(":")[0].lower()) == "data":
            return _decode(url)
        if len(url) > MAX_URL:
            raise ValueError(f"its URL has over {MAX_URL} characters; base64 must follow data:;base64,")
        if scheme == "file":
            return _read_file(unquote(urlsplit(url).path), config.allowed_local_media_path)
        return _download(url, config.allowed_media_domains)
    except (OSError, ValueError, HTTPException, urllib3.exceptions.HTTPError) as error:
        raise RequestError(f"cannot read {name}: {str(getattr(error, 'strerror', None) or error)[:200]}") from error


def _decode(url: str) -> bytes:
    # A recorder's type may have a comma, as in video/webm;codecs=vp8,opus;base64,
    marked = re.match(r"(?is)(.{0,1000}?;\s*base64\s*),", url)
    header, payload = (marked[1], url[marked.end() :]) if marked else url.partition(",")[::2]
    data = unquote_to_bytes(payload)
    content_type = header.partition(":")[2]
    kind, *parameters = map(str.strip, content_type.lower().split(";"))
    if "base64" not in parameters:
        return with_header(data, content_type)
    if kind == "video/jpeg" and b"," in data:
        return JPEG_LIST + data
    return with_header(decode_base64(data), content_type)


def decode_base64(data: bytes) -> bytes:
    data = b"".join(data.split()).rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), altchars=b"-_", validate=True)
    except binascii.Error as error:
        raise ValueError("its data URL is not valid base64") from error


def _read_file(path: str, allowed: str | None) -> bytes:
    file = Path(path).resolve()
    if not allowed or not file.is_relative_to(Path(allowed).resolve()):
        raise ValueError(f"{path:.120} is not under --allowed-local-media-path")
    if not file.is_file() or file.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path:.120} is not a file of at most {MAX_BYTES >> 20} MiB")
    return file.read_bytes()


def _download(url: str, allowed_hosts: tuple[str, ...] | None) -> bytes:
    deadline = time.monotonic() + DEADLINE
    for _ in range(MAX_REDIRECTS + 1):
        with _get(urlsplit(url), allowed_hosts, deadline) as response:
            if location := response.get_redirect_location():
                url = urljoin(url, location)
                continue
            if response.status != 200:
                raise ValueError(f"{urlsplit(url).hostname} answered {response.status}")
            data = bytearray()
            for chunk in response.stream():
                data += chunk
                if len(data) + (response.length_remaining or 0) > MAX_BYTES:
                    raise ValueError(f"its download is over the limit of {MAX_BYTES >> 20} MiB")
            return with_header(bytes(data), response.headers.get("Content-Type", ""))
    raise ValueError(f"its URL redirects more than {MAX_REDIRECTS} times")


@contextmanager
def _get(url: SplitResult, allowed_hosts: tuple[str, ...] | None, deadline: float) -> Iterator[urllib3.HTTPResponse]:
    """A socket's timeout starts again with every byte, so a timer cuts the connection at the deadline."""
    with closing(_connection(url, allowed_hosts, max(deadline - time.monotonic(), 0.001))) as connection:
        connection.connect()
        line = connection.sock

        def cut() -> None:
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

        (timer := threading.Timer(deadline - time.monotonic(), cut)).start()
        try:
            target = urllib3.util.parse_url(url.geturl()).request_uri
            headers = {"Host": url.netloc.rpartition("@")[2], "User-Agent": "tpu-mm"}
            connection.request("GET", target, headers=headers, preload_content=False)
            with connection.getresponse() as response:
                yield response
        finally:
            timer.cancel()
            if time.monotonic() >= deadline:  # whatever the cut made of the response, it is not whole
                raise ValueError(f"its download took over {DEADLINE} s")


def _connection(url: SplitResult, allowed_hosts: tuple[str, ...] | None, timeout: float) -> HTTPConnection:
    """To the very address that was checked: a second look-up could give another."""
    if url.scheme not in ("http", "https") or not (host := url.hostname):
        raise ValueError("its URL must start with https://, http://, data: or file://")
    listed = host in map(str.lower, allowed_hosts or ())
    if allowed_hosts is not None and not listed:
        raise ValueError(f"{host} is not in --allowed-media-domains")
    found = sorted(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))  # IPv4 first
    address = ipaddress.ip_address(found[0][4][0])
    if not listed and not _is_public(address):
        raise ValueError(f"{host} is not a public address; name it in --allowed-media-domains")
    if url.scheme == "http":
        return HTTPConnection(str(address), url.port or 80, timeout=timeout)
    return HTTPSConnection(str(address), url.port or 443, timeout=timeout, server_hostname=host)


def _is_public(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):  # it may lead to an IPv4 address
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return _is_public(inner)
    return address.is_global and not address.is_multicast
