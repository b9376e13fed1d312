"""Checks each request's host, origin, credentials and body size before routing, and adds the security headers."""

from urllib.parse import quote, urlencode

from fastapi import HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from sqlalchemy.exc import SQLAlchemyError
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from passlens.app.web.errors import ErrorDetail, accepts_html, build_error_response, explain_error, get_relative_path
from passlens.app.web.templating import ASSETS
from passlens.compiler.api import UPLOAD

from .authentication import AccessPolicy, is_loopback
from .sessions import COOKIE, SessionStore

_PUBLIC_PATHS = ("/healthz", "/sign-in", "/static/css/base.css", "/static/js/theme.js", "/static/icon.svg")
_UPLOAD_PATHS = ("/api/runs", "/api/imports")
_MAX_NON_UPLOAD_BYTES = 64 << 10
_HEADERS = {
    # plotly.js inserts inline style elements. Inline scripts stay forbidden.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def _get_cache_control(path: str, status: int) -> str:
    """Return the Cache-Control header. Only static files may be stored, since the rest must not outlive a session."""
    if status == 200 and path.startswith(f"{ASSETS}/"):
        return "private, max-age=31536000, immutable"
    return "private, no-cache" if status in (200, 304) and path.startswith(("/static/", "/vendor/")) else "no-store"


def _parse_host_name(header: str) -> str:
    return header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]


def _get_size_error(request: Request, size: int) -> str | None:
    if get_relative_path(request) in _UPLOAD_PATHS:
        return UPLOAD.format_limit_error("the request") if size > UPLOAD.value else None
    return (
        f"the request is over the limit of {_MAX_NON_UPLOAD_BYTES >> 10} KiB" if size > _MAX_NON_UPLOAD_BYTES else None
    )


class RequestGuard:
    def __init__(self, app: ASGIApp, access: AccessPolicy, sessions: SessionStore) -> None:
        self._app, self._policy, self._sessions = app, access, sessions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # Some proxies strip their path prefix and others keep it.
        root = scope["root_path"] = self._policy.root
        if not scope["path"].startswith(f"{root}/"):
            scope["path"] = f"{root}/" if scope["path"] == root else root + scope["path"]
        request, received = Request(scope), 0
        # Read now, since routing to a mount extends the scope's root path.
        path = get_relative_path(request)

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if size_error := _get_size_error(request, received):
                raise HTTPException(413, size_error)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                cache_control = _get_cache_control(path, message["status"])
                MutableHeaders(scope=message).update(_HEADERS | {"Cache-Control": cache_control})
            await send(message)

        respond = await self._check_request(request) or self._app
        return await respond(scope, receive_within_limit, send_with_headers)

    async def _check_request(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if self._policy.token is None and not is_loopback(_parse_host_name(host)):
            message = "this server accepts only loopback host names; set PASSLENS_TOKEN to serve under another name"
            return build_error_response(request, 403, ErrorDetail(message=message))
        if origin and origin.lower() not in (f"http://{host}", f"https://{host}", self._policy.origin):
            message = "cross-origin requests are rejected; behind a proxy, pass its URL as --url"
            return build_error_response(request, 403, ErrorDetail(message=message))
        if get_relative_path(request) not in _PUBLIC_PATHS and not self._policy.is_authorized(request):
            try:
                is_signed_in = await run_in_threadpool(self._sessions.has_session, request.cookies.get(COOKIE, ""))
            except SQLAlchemyError as error:
                return build_error_response(request, *explain_error(error))
            if not is_signed_in:
                return self._build_challenge(request)
            request.scope["is_signed_in"] = True
        if size_error := _get_size_error(request, int(request.headers.get("content-length", 0))):
            return build_error_response(request, 413, ErrorDetail(message=size_error))
        return None

    def _build_challenge(self, request: Request) -> Response:
        if request.method == "GET" and accepts_html(request):
            query = request.scope["query_string"].decode(errors="replace")
            requested_url = quote(get_relative_path(request)) + (f"?{query}" if query else "")
            return RedirectResponse(f"{self._policy.root}/sign-in?{urlencode({'next': requested_url})}", 303)
        response = build_error_response(
            request, 401, ErrorDetail(message="sign in, or send 'Authorization: Bearer TOKEN'")
        )
        response.headers["WWW-Authenticate"] = "Bearer"
        return response
