"""Imported by every Python under `weightfsctl run`, and compiled each time: so it stays short.

Python 2 has to compile it too, so its types are in comments.
"""

import os
import sys

_HERE = os.path.dirname(__file__)
_SELF = sys.modules[__name__]  # Python 2 empties a module that nothing refers to


class _Finder:
    is_to_share = "WEIGHTFS_RUN_SHARE" in os.environ

    def find_spec(self, name, path=None, target=None):
        # type: (str, object, object) -> object
        if name == "safetensors":
            file = "/safetensors_hook.py"
        elif self.is_to_share and name in ("torch", "transformers", "diffusers", "weightfs"):
            file, self.is_to_share = "/share_hook.py", False
        else:
            return None
        from importlib.machinery import SourceFileLoader

        hook = type(sys)("weightfs_run")
        hook.__file__ = _HERE + file
        SourceFileLoader(hook.__name__, hook.__file__).exec_module(hook)
        return hook.find(self, name)


# safetensors itself needs that release.
if sys.hexversion >= 0x03070000:
    sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
# The one that this hides runs as it would have. If there is none, `site` expects that error.
sys.path[:] = [path for path in sys.path if path != _HERE]
del sys.modules[__name__]
__import__(__name__)
