"""The HTML pages. Each page's script loads its content from the API."""

from fastapi import APIRouter, Request, Response
from fastapi.staticfiles import StaticFiles

from passlens.app.catalog import list_examples, list_passes
from passlens.app.web.openapi_reference import ApiReference
from passlens.app.web.services import RunId, SharedServices, StepNumber
from passlens.app.web.templating import templates
from passlens.compiler.api.modules import DEFAULT_PASSES

router = APIRouter(include_in_schema=False)


@router.get("/")
def render_home_page(request: Request) -> Response:
    context = {
        "examples": list_examples(),
        "default_passes": DEFAULT_PASSES,
        "catalog": list_passes(),
    }
    return templates.TemplateResponse(request, "home.html", context)


@router.get("/runs/{id}")
def render_run_page(request: Request, services: SharedServices, id: RunId) -> Response:
    return templates.TemplateResponse(request, "run.html", {"run": services.store.get_run(id)})


@router.get("/runs/{id}/steps/{n}")
def render_step_page(request: Request, services: SharedServices, id: RunId, n: StepNumber) -> Response:
    return render_run_page(request, services, id)


@router.get("/docs")
def render_api_reference(request: Request) -> Response:
    return templates.TemplateResponse(request, "api.html", {"reference": ApiReference(request.app.openapi())})


@router.get("/vendor/plotly.js")
async def get_plotly_script(request: Request) -> Response:
    return await StaticFiles(packages=[("plotly", "package_data")]).get_response("plotly.min.js", request.scope)
