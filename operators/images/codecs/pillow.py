"""A private copy of Pillow, whose settings are isolated from those of the user's program.

Pillow's settings are module globals. A training script that sets `ImageFile.LOAD_TRUNCATED_IMAGES` would make truncated
files decode without an error, and `Image.MAX_IMAGE_PIXELS` would override `max_pixels`. Neither settings nor warning
filters can be changed for one thread. So Pillow's Python modules are imported a second time under another package name,
where they have settings of their own. The C extensions are shared.
"""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import logging
import sys
import threading
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from blobflow.proto.errors import DataError

_PACKAGE = "_blobflow_pillow"
_EXTENSIONS = ("_imaging", "_imagingcms", "_webp", "_avif")
# Pillow's warnings are about metadata that blobflow does not use
_NO_WARNINGS = SimpleNamespace(warn=lambda *arguments, **keywords: None)
_SETTINGS: dict[str, dict[str, Any]] = {
    "Image": {"MAX_IMAGE_PIXELS": None},  # `read_header` enforces the limit
    "TiffImagePlugin": {"READ_LIBTIFF": True},  # Pillow's own reader leaves missing strips black
    "AvifImagePlugin": {"DEFAULT_MAX_THREADS": 1},  # the reader's threads already decode an image each
}
_LONGEST_CAUSE = 200

_TiffErrorHandler = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p)
_thread = threading.local()  # `tiff_errors` is a list while the thread is inside `decoding`
_tiff_handlers: dict[str, Any] = {}


@functools.cache
def module(name: str) -> Any:
    """The private copy of `PIL.<name>`."""
    if name == "Image":
        _create_package()
    else:
        module("Image")
    if name == "TiffImagePlugin":
        _capture_libtiff_errors()
    loaded = importlib.import_module(f"{_PACKAGE}.{name}")
    vars(loaded).update(_SETTINGS.get(name, {}), warnings=_NO_WARNINGS)
    return loaded


def _create_package() -> None:
    import PIL

    def shared(name: str) -> Any:
        """Shares PIL's C extensions and constants. For a module, AttributeError makes Python import a new copy."""
        if name in _EXTENSIONS:
            return importlib.import_module(f"PIL.{name}")
        if isinstance(value := getattr(PIL, name), ModuleType) or name == "__file__":
            raise AttributeError(name)
        return value

    package = importlib.util.module_from_spec(ModuleSpec(_PACKAGE, None, is_package=True))
    vars(package).update(__path__=PIL.__path__, __getattr__=shared)
    logging.getLogger(_PACKAGE).setLevel(logging.CRITICAL)
    sys.modules.setdefault(_PACKAGE, package)  # another thread may have been first


def _capture_libtiff_errors() -> None:
    """Installs a libtiff error handler that collects the errors of threads inside `decoding`, and passes others on.

    By default libtiff prints its errors to stderr.
    """

    def handle(function: bytes | None, template: bytes, arguments: int) -> None:
        if (errors := getattr(_thread, "tiff_errors", None)) is not None:
            text = ctypes.create_string_buffer(_LONGEST_CAUSE)
            ctypes.pythonapi.PyOS_vsnprintf(text, ctypes.c_size_t(len(text)), template, ctypes.c_void_p(arguments))
            errors.append(((function or b"").decode(errors="replace"), text.value.decode(errors="replace")))
        elif previous := _tiff_handlers.get("previous"):
            previous(function, template, arguments)

    # A static build of Pillow does not export libtiff's functions.
    install = getattr(ctypes.CDLL(module("Image").core.__file__), "TIFFSetErrorHandler", None)
    handler = _TiffErrorHandler(handle)
    if install and _tiff_handlers.setdefault("own", handler) is handler:  # once, whichever thread is first
        install.restype = _TiffErrorHandler
        _tiff_handlers["previous"] = install(handler)


@contextlib.contextmanager
def decoding(format: str) -> Iterator[None]:
    """Turns whatever Pillow raises about a file, and what libtiff reports about its pixels, into a DataError."""
    errors: list[tuple[str, str]] = []
    _thread.tiff_errors = errors
    try:
        yield
        # Some of libtiff's codecs report a damaged row and go on.
        for function, message in errors:
            if "Decode" in function or "Fill" in function:
                raise OSError(message)
    except (DataError, MemoryError, ImportError):
        raise
    except Exception as error:
        cause = (errors[-1][1] if errors else str(error) or type(error).__name__)[:_LONGEST_CAUSE]
        raise DataError(f"the {format} is cut short or damaged, or of a kind that cannot be decoded: {cause}") from None
    finally:
        _thread.tiff_errors = None
