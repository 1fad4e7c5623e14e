"""The host, which computes with NumPy."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from blobflow.runtime.devices.base import Device
from blobflow.runtime.ir.values import Array


class Cpu(Device):
    name = "cpu"
    xp = np

    def computing(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def upload(self, array: Array) -> Array:
        return array

    def download(self, array: Array) -> Array:
        return array

    def hand_out(self, array: Array) -> Array:
        return array
