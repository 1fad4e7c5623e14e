"""A Ray instance for benchmarks and tests, which listens on loopback and contacts nothing else."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

_ENVIRONMENT = {
    # Otherwise Ray finds its address by the route to a public name server, and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}


@contextlib.contextmanager
def local_ray(cpus: int) -> Iterator[Any]:
    """Gives the module `ray`, with a new instance running."""
    token = {"RAY_AUTH_TOKEN": secrets.token_hex()}  # otherwise Ray saves a token in the user's home
    with mock.patch.dict(os.environ, _ENVIRONMENT | token), tempfile.TemporaryDirectory(prefix="ray") as folder:
        import ray

        with (
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # if Ray was imported earlier
            # Even with the dashboard and usage statistics off, that server asks the clouds' metadata addresses.
            mock.patch("ray._private.services.start_api_server", return_value=(None, None)),
        ):
            try:
                ray.init(
                    "local",
                    num_cpus=cpus,
                    num_gpus=0,
                    resources={"TPU": 0},  # on a TPU machine, Ray would ask the metadata server for the type
                    object_store_memory=2 << 30,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level="error",
                    _temp_dir=folder,
                )
                yield ray
            finally:
                ray.shutdown()
