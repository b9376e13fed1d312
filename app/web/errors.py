"""Maps exceptions to JSON with a message and a source position, or to an HTML page if the client accepts one."""

import errno
import json

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from sqlalchemy.exc import OperationalError, TimeoutError
from starlette.exceptions import HTTPException

from passlens.app.store.atomic_write import DiskFull
from passlens.app.store.database import format_database_error
from passlens.app.store.runs import NotFound
from passlens.app.views.schemas import Model
from passlens.compiler.api import InputError, PasslensError

from .templating import get_root_path, templates


class ErrorDetail(Model):
    message: str
    file: str | None = None
    line: int | None = None
    column: int | None = None
    excerpt: str | None = None
    """The line, with a caret under the column."""
    field: str | None = None
    """The invalid field of the request."""


class ErrorResponse(Model):
    error: ErrorDetail


def get_relative_path(request: Request) -> str:
    """Return the path of `request` without the proxy's prefix."""
    return str(request.scope["path"]).removeprefix(get_root_path(request))


def accepts_html(request: Request) -> bool:
    """Return whether `request` is a browser's request for a page."""
    return not get_relative_path(request).startswith("/api/") and "text/html" in request.headers.get("accept", "")


def build_error_response(request: Request, status: int, detail: ErrorDetail) -> Response:
    """Return a response with `status` that reports `detail`, as HTML or JSON depending on `request`."""
    if not accepts_html(request):
        # json.dumps escapes non-ASCII text, because a message may quote an unpaired surrogate from the request.
        return Response(json.dumps(ErrorResponse(error=detail).model_dump()), status, media_type="application/json")
    return templates.TemplateResponse(request, "error.html", {"message": detail.message}, status)


def explain_error(error: Exception) -> tuple[int, ErrorDetail]:
    """Return the HTTP status and the response body for `error`."""
    match error:
        case InputError(position=place) if place:
            location = {
                "file": place.file,
                "line": place.line,
                "column": place.column,
                "excerpt": place.format_excerpt(),
            }
            return 400, ErrorDetail.model_validate({"message": error.message, **location})
        case InputError():
            return 400, ErrorDetail(message=error.message)
        case NotFound():
            return 404, ErrorDetail(message=str(error))
        case RequestValidationError():
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"][1:])) or "body"
            return 422, ErrorDetail(message=f"{field}: {first['msg']}", field=field)
        case HTTPException(__cause__=OSError() as cause):
            return explain_error(cause)
        case HTTPException():
            return error.status_code, ErrorDetail(message=error.detail)
        case DiskFull() | OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return 507, ErrorDetail(message=str(DiskFull()))
        case FileNotFoundError():
            return 404, ErrorDetail(message="the run's files are missing from the data directory")
        case OSError():
            return 503, ErrorDetail(message=f"the data directory cannot be used: {error.strerror}")
        case OperationalError() | TimeoutError():
            return 503, ErrorDetail(message=f"the database cannot be used: {format_database_error(error)}")
        case PasslensError():
            return 422, ErrorDetail(message=str(error))
    return 500, ErrorDetail(message=f"Passlens has a bug ({type(error).__name__}); the server's log has the details")


def register_error_handlers(app: FastAPI) -> None:
    """Make `app` convert every exception to an error response."""

    async def handle_error(request: Request, error: Exception) -> Response:
        response = build_error_response(request, *explain_error(error))
        if isinstance(error, HTTPException):
            response.headers.update(error.headers or {})
        return response

    for error_type in (
        PasslensError,
        RequestValidationError,
        HTTPException,
        OSError,
        OperationalError,
        TimeoutError,
        Exception,
    ):
        app.add_exception_handler(error_type, handle_error)
