"""A GPU's JPEG decoder."""

from typing import Any

from blobflow.runtime.devices import Device


def hardware_for(device: Device) -> Any:
    return None
