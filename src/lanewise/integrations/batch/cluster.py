"""Joining a Ray cluster, or starting one that keeps to this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from lanewise.integrations.extras import needing

with needing("ray"):
    import ray

LOCAL = "local"


@contextmanager
def connected(address: str, local_cpus: int) -> Iterator[None]:
    try:
        if address == LOCAL:
            _start_local(local_cpus)
        else:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        yield
    finally:
        ray.shutdown()


def _start_local(cpus: int) -> None:
    """Ray has no public setting for either patch. If a version lacks what they replace, nothing starts."""
    environment = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, environment),
        # With clusters off, on any system, Ray keeps to loopback, and does not seek its address by way of 8.8.8.8.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with no dashboard and no usage statistics, this server would ask cloud metadata addresses where it is.
        patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            LOCAL,
            num_cpus=cpus,
            num_gpus=0,
            resources={"TPU": 0},  # Ray asks a metadata address about any that it finds
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
