"""Caches the responses for finished runs, which are immutable."""

from collections.abc import Callable, Coroutine
from typing import Any

from cachetools import LRUCache
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute

_MAX_CACHE_BYTES = 128 << 20
_MAX_ENTRY_BYTES = 4 << 20
# Only the event loop's thread accesses it, so it needs no lock.
_RESPONSES: LRUCache[tuple[str, str], tuple[bytes, str]] = LRUCache(
    _MAX_CACHE_BYTES, lambda entry: len(entry[0]) + 1000
)


class CachedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle_with_cache(request: Request) -> Response:
            # The store is queried on every request, because another server may have deleted the run.
            has_ended = await run_in_threadpool(request.app.state.services.store.has_ended, request.path_params["id"])
            if not has_ended or "against" in request.query_params:
                return await handler(request)
            if cached := _RESPONSES.get(key := (request.scope["path"], request.url.query)):
                return Response(cached[0], media_type=cached[1])
            response = await handler(request)
            if response.status_code == 200 and len(response.body) <= _MAX_ENTRY_BYTES:
                _RESPONSES[key] = bytes(response.body), response.headers["content-type"]
            return response

        return handle_with_cache
