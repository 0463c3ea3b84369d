"""Python runs this at start-up, where PYTHONPATH leads here."""

import sys

_hook = __import__("pyrte_hook")
sys.path[:] = [path for path in sys.path if path != _hook.SITE]
_hook.install()

_this = sys.modules.pop(__name__)
try:  # the one that this file hides
    __import__(__name__)
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)
