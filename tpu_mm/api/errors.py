"""Errors in OpenAI's shape."""

from typing import Any

from tpu_mm.errors import EngineDeadError, RequestError, UserError, WorkerCrashed
from tpu_mm.outputs import AnswerError, ErrorCause
from tpu_mm.transcripts import WindowFailed

MAX_MESSAGE_CHARS = 600  # a message may quote a name or a value, but never a payload
UNSERVABLE = "the prompt, its media or its options cannot be served"
ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None, summary: str | None = None
    ) -> None:
        """`summary` is for the log, where the message could quote the request."""
        if len(message) > MAX_MESSAGE_CHARS:
            message = message[:MAX_MESSAGE_CHARS] + "..."
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.summary = summary or (f"the field {param} cannot be served" if param else message)

    @property
    def body(self) -> dict[str, Any]:
        default_type = "invalid_request_error" if self.status < 500 else "server_error"
        error_type = ERROR_TYPES.get(self.status, default_type)
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        summary = error.summary or (None if error.param else UNSERVABLE)
        return ApiError(400, str(error), code=error.code, param=error.param, summary=summary)
    if isinstance(error, UserError):
        return ApiError(400, str(error), summary=UNSERVABLE)
    if isinstance(error, WorkerCrashed | WindowFailed):
        return ApiError(500, str(error))
    if isinstance(error, EngineDeadError):
        return ApiError(503, f"the engine has failed: {error}")
    return ApiError(500, f"the server failed on this request with {type(error).__name__}; its log has more")


def is_unexpected(error: Exception) -> bool:
    """Whether it is a bug, whose traceback belongs in the log."""
    return not isinstance(error, ApiError | UserError | WorkerCrashed | WindowFailed | EngineDeadError)


def failed_answer(error: AnswerError) -> ApiError:
    """Only a grammar that passes its limits is the client's fault."""
    if error.cause is ErrorCause.GRAMMAR_LIMITS:
        return ApiError(400, error.message, code="structured_output_failed")
    return ApiError(500, error.message)
