"""Errors in OpenAI's shape."""

from typing import Any

from tpu_mm.errors import UserError

LONGEST = 600  # a message may quote a name or a value, but never a payload
TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message if len(message) <= LONGEST else message[:LONGEST] + "...")
        self.status, self._code, self._param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self._param, "code": self._code}}


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, UserError):
        too_long = str(error).startswith("the prompt is too long")
        return ApiError(400, str(error), "context_length_exceeded" if too_long else None)
    return ApiError(500, f"the server failed on this request with {type(error).__name__}; its log has more")
