"""The interface of a device, and the host."""

import contextlib
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from blobflow.runtime.ir.values import Array


class Device(ABC):
    name: str
    xp: Any  # NumPy, or a module like it
    is_symbolic = False  # it only records what is computed

    @abstractmethod
    def computing(self) -> AbstractContextManager[Any]:
        """Kernels started inside it run on this device, in order."""

    @abstractmethod
    def upload(self, array: Array) -> Array:
        """A host array on this device."""

    @abstractmethod
    def download(self, array: Array) -> Array:
        """An array of this device on the host, once it is computed."""

    @abstractmethod
    def hand_out(self, array: Array) -> Array:
        """The same memory, safe for users and other libraries to read and write until they drop it."""

    def __repr__(self) -> str:
        return self.name


class Cpu(Device):
    name = "cpu"
    xp: Any = np

    def computing(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def upload(self, array: Array) -> Array:
        return array

    download = hand_out = upload
