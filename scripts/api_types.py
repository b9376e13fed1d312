"""Generates static/js/api.d.ts from the API's OpenAPI schema, so that `tsc` checks the scripts against it."""

import json
import subprocess
from pathlib import Path

from fastapi import FastAPI

from passlens.app.web import routes

ROOT = Path(__file__).parents[1]

if __name__ == "__main__":
    app = FastAPI()
    app.include_router(routes.router)
    command = [ROOT / "node_modules/.bin/openapi-typescript", "--root-types", "--root-types-no-schema-prefix"]
    declarations = subprocess.check_output(command, input=json.dumps(app.openapi()), text=True)
    (ROOT / "static/js/api.d.ts").write_text(f"{declarations}export as namespace Api;\n")
