"""The paths that take a GET."""

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from lanewise.integrations.server.errors import ApiError
from lanewise.integrations.server.service import Service
from lanewise.integrations.server.wire import Json, json_response


def routes(service: Service) -> list[Route]:
    def described(name: str) -> Json:
        model = service.models[name]
        about = {"id": name, "object": "model", "created": service.started, "owned_by": "lanewise"}
        return about | {"max_model_len": model.context, "tasks": sorted(model.tasks)}

    async def health(_: Request) -> Response:
        return json_response({"status": "ok"})

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": [*map(described, service.models)]})

    async def model(request: Request) -> Response:
        if (name := request.path_params["name"]) not in service.models:
            raise ApiError(404, f"there is no model {name:.200}", "model_not_found", "model")
        return json_response(described(name))

    paths = {"/health": health, "/metrics": metrics, "/v1/models": models, "/v1/models/{name:path}": model}
    return [Route(path, endpoint) for path, endpoint in paths.items()]
