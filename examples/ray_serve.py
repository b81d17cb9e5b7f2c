"""Two replicas behind Ray Serve. Either gives the same bits, so it does not matter which one answers.

LANEWISE_API_KEY=... serve run ray_serve:build model=HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0 threads=4
"""

import os

from ray import serve

import lanewise as lw
from lanewise.server import create_app


def build(arguments: dict[str, str]) -> serve.Application:
    source, threads, key = arguments["model"], int(arguments["threads"]), os.environ["LANEWISE_API_KEY"]
    replica = serve.ingress(lambda: create_app(lw.load(source, threads), api_key=key))()
    # Ray's default would let only five requests share a replica's passes.
    deployment = serve.deployment(
        replica, num_replicas=2, max_ongoing_requests=256, ray_actor_options={"num_cpus": threads}
    )
    return deployment.bind()
