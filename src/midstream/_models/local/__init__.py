"""The embedded engine: a model that runs on this machine, with no key and no server."""

from midstream._models.local.model import local_model

__all__ = ["local_model"]
