"""Who may use the server. With --api-key, whoever has a key. Without it, any program but a page in a browser."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from tpu_mm.api.errors import ApiError
from tpu_mm.config.options import Config


class Access:
    def __init__(self, config: Config, address: str) -> None:
        """`address` is the one that the server listens on."""
        self._keys = config.api_key or ()
        self._own_name = config.host.lower()
        self._on_loopback = ipaddress.ip_address(address).is_loopback

    def identify(self, headers: Headers) -> str:
        """Refuses a client that may not use the server. Returns its cache salt: each key has its own."""
        if self._keys:
            return f"key {self._key_number(headers.get('authorization', ''))}"
        self._refuse_web_pages(headers)
        return ""

    def _key_number(self, authorization: str) -> int:
        scheme, _, token = authorization.partition(" ")
        offered = token.strip().encode("latin-1")
        matches = [hmac.compare_digest(offered, key.encode()) for key in self._keys]
        if scheme.lower() != "bearer" or not any(matches):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")
        return matches.index(True)

    def _refuse_web_pages(self, headers: Headers) -> None:
        """A page can post to any address, and can read the reply if it points its own name at this machine."""
        host = headers.get("host", "localhost")
        local_host = self._is_local(host)
        if self._on_loopback and not local_host:
            raise ApiError(403, "with no --api-key, this server answers only a Host of localhost or an IP address")
        origin = headers.get("origin")  # a browser sends it with every POST
        if origin is not None and not (local_host and origin == f"http://{host}"):
            raise ApiError(403, "with no --api-key, this server answers no request that a web page makes")
        # Old browsers send a form with no Origin, and text/plain is the one type in which a form can hold JSON.
        if headers.get("content-type", "").lower().startswith("text/plain"):
            raise ApiError(415, "the body's Content-Type is text/plain; it must be application/json")

    def _is_local(self, host: str) -> bool:
        """Whether it is an IP address or one of this machine's own names, which no stranger's DNS can point here."""
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            if name not in ("localhost", self._own_name) and not name.endswith(".localhost"):
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True
