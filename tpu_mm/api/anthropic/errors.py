"""Errors in Anthropic's shape. It imports no torch, since the server refuses requests while the model loads."""

from typing import Any

from tpu_mm.api.errors import ApiError

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def anthropic_error(error: ApiError) -> dict[str, Any]:
    """It is a response's body, or a stream's last event."""
    default_type = "invalid_request_error" if error.status < 500 else "api_error"
    return {"type": "error", "error": {"type": ERROR_TYPES.get(error.status, default_type), "message": str(error)}}
