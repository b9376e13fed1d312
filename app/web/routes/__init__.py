"""All the routes for runs and their steps."""

from fastapi import APIRouter

from . import comparison, execution, runs, steps, uploads

router = APIRouter()
for routes in (uploads, runs, comparison, steps, execution):
    router.include_router(routes.router)
