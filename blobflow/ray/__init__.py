"""Data sets for Ray Data. Importing this imports Ray, which the `ray` extra installs."""

from blobflow.ray.datasource import Datasource

__all__ = ["Datasource"]
