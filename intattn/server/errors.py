"""Refusals, in the shapes that OpenAI's clients read, and Anthropic's."""

from typing import Any

from pydantic import ValidationError

from ..runtime.text.long_text import TooLongError
from ..runtime.text.schemas.rules import TooLargeError

# What a request can cause. Anything else is the server's own fault.
REQUEST_FAULTS = (MemoryError, RecursionError, TypeError, ValueError)
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


def refusal(error: Exception) -> ApiError:
    """For one of REQUEST_FAULTS, or for an error that is a refusal already."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        return _of_field(error)
    if isinstance(error, TooLongError):  # clients know it by this code or by these words, and then trim
        return ApiError(400, f"prompt is too long: {error}", code="context_length_exceeded")
    if isinstance(error, MemoryError):
        return ApiError(400, f"out of memory: {error}", code="insufficient_memory")
    if isinstance(error, RecursionError):
        return ApiError(400, "the request is nested too deeply")
    return ApiError(413 if isinstance(error, TooLargeError) else 400, str(error))


def _of_field(error: ValidationError) -> ApiError:
    fault = max(error.errors(include_input=False), key=lambda fault: len(fault["loc"]))  # a union's nearest miss
    # pydantic puts the names of a union's members among those of the fields.
    path = [str(part) for part in fault["loc"] if not _is_type_name(str(part))] or [str(fault["loc"][0])]
    field = ".".join(path)[:200]
    if fault["type"] == "extra_forbidden":
        return ApiError(400, f"{field} is not supported", param=field, code="unsupported_parameter")
    return ApiError(400, f"{field} is not valid: {fault['msg']:.300}", param=field, code="invalid_value")


def _is_type_name(part: str) -> bool:
    return "[" in part or part[:1].isupper() or part in ("str", "int")
