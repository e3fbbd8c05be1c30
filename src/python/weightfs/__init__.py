"""Loads model weights into host or GPU memory at the speed of the link.

Importing this package imports no framework.
"""

from ._attach import attach, evict, status
from ._checkpoint import describe
from ._loading import iterate, load
from ._native import VERSION as __version__
from ._pretrained import from_pretrained
from ._publishing import publish

__all__ = [
    "__version__",
    "attach",
    "describe",
    "evict",
    "from_pretrained",
    "iterate",
    "load",
    "publish",
    "status",
]
