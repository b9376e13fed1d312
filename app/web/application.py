"""Assembles the FastAPI application from its routes and middleware."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from anyio import to_thread
from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from . import routes as api
from .errors import ErrorResponse, register_error_handlers
from .middleware.authentication import AccessPolicy
from .middleware.metrics import MetricsMiddleware, create_registry
from .middleware.request_guard import RequestGuard
from .middleware.sessions import SessionStore
from .routes import export_import, login, pages, server
from .services import Services
from .templating import ASSETS, STATIC

_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse, "description": "The error's message and source position."},
    "5XX": {"model": ErrorResponse, "description": "The disk is full, or the database is unreachable."},
}
_THREAD_LIMIT = 400


@asynccontextmanager
async def _raise_thread_limit(app: FastAPI) -> AsyncIterator[None]:
    # An upload blocks a thread while it waits for a parser process, and a burst of uploads must not block the pages.
    to_thread.current_default_thread_limiter().total_tokens = _THREAD_LIMIT
    yield


def create_app(services: Services, policy: AccessPolicy) -> FastAPI:
    """Return the application that serves `services` under the access `policy`."""
    # FastAPI's documentation pages load from a CDN, so `pages` serves a replacement.
    app = FastAPI(
        title="Passlens", version=version("passlens"), docs_url=None, redoc_url=None, lifespan=_raise_thread_limit
    )
    # A redirect would use this server's host name instead of the proxy's.
    app.router.redirect_slashes = False
    app.state.services, app.state.access, app.state.registry = services, policy, create_registry(services)
    for routes in (api, export_import, server, pages, login):
        app.include_router(routes.router, responses=_ERROR_RESPONSES)
    for path in ("/static", ASSETS):
        app.mount(path, StaticFiles(directory=STATIC))
    app.state.sessions = SessionStore(services.store.database, policy.token or "")
    app.add_middleware(RequestGuard, access=policy, sessions=app.state.sessions)
    app.add_middleware(MetricsMiddleware, registry=app.state.registry)
    register_error_handlers(app)
    return app
