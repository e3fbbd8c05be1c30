"""Loads model weights into host or GPU memory at the speed of the link.

Importing this package imports no framework.
"""

from ._integrations.pretrained import from_pretrained
from ._load.checkpoint import describe
from ._load.loading import iterate, load
from ._load.prefetching import prefetch
from ._native import VERSION as __version__
from ._share.attach import attach, evict, status
from ._share.publishing import publish

__all__ = [
    "__version__",
    "attach",
    "describe",
    "evict",
    "from_pretrained",
    "iterate",
    "load",
    "prefetch",
    "publish",
    "status",
]
