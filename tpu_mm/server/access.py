"""Who may use the server. With --api-key, whoever has a key. Without it, any program but another site's page."""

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
        self._allowed_origins = config.allowed_origins
        self._own_scheme = "https" if config.ssl_certfile else "http"
        self._own_name = config.host.lower()
        self._on_loopback = ipaddress.ip_address(address).is_loopback

    def identify(self, headers: Headers) -> str:
        """Refuses a client that may not use the server. Returns its cache salt: each key has its own."""
        if self._keys:
            return f"key {self._key_number(headers)}"
        self._refuse_web_pages(headers)
        return ""

    def _key_number(self, headers: Headers) -> int:
        """OpenAI's clients send a bearer token. Anthropic's send x-api-key, and may send both."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer_token = token if scheme.lower() == "bearer" else ""
        for offered in filter(None, [bearer_token.strip(), headers.get("x-api-key")]):
            matches = [hmac.compare_digest(offered.encode("latin-1"), key.encode()) for key in self._keys]
            if any(matches):
                return matches.index(True)
        raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")

    def _refuse_web_pages(self, headers: Headers) -> None:
        """A page can post to any address, and can read the reply if it points its own name at this machine."""
        host = headers.get("host", "localhost")
        local_host = self._is_local(host)
        if self._on_loopback and not local_host:
            raise ApiError(403, "with no --api-key, this server answers only a Host of localhost or an IP address")
        origin = headers.get("origin")  # a browser sends it with every POST
        is_own_page = local_host and origin == f"{self._own_scheme}://{host}"
        is_allowed = origin in self._allowed_origins or "*" in self._allowed_origins
        if origin is not None and not (is_own_page or is_allowed):
            raise ApiError(
                403,
                "with no --api-key, this server answers only its own page at localhost or an IP address, "
                "and the web pages of --allowed-origins",
            )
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
