"""The routes that exchange the token for a session cookie, and end the session."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from passlens.app.web.middleware.authentication import AccessPolicy
from passlens.app.web.middleware.sessions import COOKIE, COOKIE_SECONDS, SessionStore
from passlens.app.web.templating import templates

router = APIRouter(include_in_schema=False)
_LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")


@router.get("/sign-in")
def render_sign_in_page(request: Request, next: str = "/") -> Response:
    return templates.TemplateResponse(request, "sign_in.html", {"next": next})


@router.post("/sign-in")
def sign_in(request: Request, token: Annotated[str, Form()] = "", next: Annotated[str, Form()] = "/") -> Response:
    policy: AccessPolicy = request.app.state.access
    if not policy.is_valid_token(token.strip()):
        return templates.TemplateResponse(request, "sign_in.html", {"next": next, "is_invalid": True}, 401)
    response = RedirectResponse(policy.root + (next if _LOCAL_PATH.fullmatch(next) else "/"), 303)
    # A browser discards a Secure cookie that is set over plain HTTP.
    is_tls = request.headers.get("origin", policy.origin or str(request.url)).startswith("https:")
    sessions: SessionStore = request.app.state.sessions
    # Delete the session that this cookie replaces, which could otherwise never be signed out.
    sessions.delete_session(request.cookies.get(COOKIE, ""))
    cookie = sessions.create_session()
    response.set_cookie(COOKIE, cookie, COOKIE_SECONDS, path=policy.root or "/", secure=is_tls, httponly=True)
    return response


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    policy: AccessPolicy = request.app.state.access
    request.app.state.sessions.delete_session(request.cookies.get(COOKIE, ""))
    response = RedirectResponse(f"{policy.root}/sign-in", 303)
    response.delete_cookie(COOKIE, policy.root or "/")
    return response
