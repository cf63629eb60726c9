"""The OpenAPI document, which is made from the table of routes."""

from importlib.metadata import version
from typing import Any

import msgspec

from tercet.frontend.api.json_text import Json
from tercet.frontend.http.gate import PROBES
from tercet.frontend.http.route import Route
from tercet.frontend.http.route_table import ROUTES
from tercet.frontend.http.server_config import ServerConfig

NAME_IN_PATH = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}


def openapi_document(config: ServerConfig) -> Json:
    kinds = list(dict.fromkeys(kind for route in ROUTES for kind in (*route.body, route.reply)))
    found, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(kinds, found, strict=True))

    paths: dict[str, Json] = {}
    for path, summary in PROBES.items():
        paths[path] = {"get": {"summary": summary, "responses": {"200": {"description": "Success"}}}}
    for route in ROUTES:
        if route.is_for_trainers and not config.enable_training_routes:
            continue
        operation = _operation(route, schemas)
        if config.api_key and not route.public:
            operation["security"] = [{"key": []}]
        methods = paths.setdefault(route.path.replace(":path", ""), {})
        methods[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tercet", "version": version("tercet")},
        "servers": [{"url": config.root_path or "/"}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schemas: dict[Any, Json]) -> Json:
    success: Json = {"description": "Success"}
    if route.reply:
        success["content"] = {"application/json": {"schema": schemas[route.reply]}}
    operation: Json = {"summary": route.summary, "responses": {"200": success}}
    if route.body:
        schema = {"allOf": [schemas[kind] for kind in route.body]}
        media_type = "multipart/form-data" if route.read_form else "application/json"
        operation["requestBody"] = {"required": True, "content": {media_type: {"schema": schema}}}
    if "{name" in route.path:
        operation["parameters"] = [NAME_IN_PATH]
    return operation
