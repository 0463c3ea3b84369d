"""What a job that encrypts its own links needs, and what it must go without."""

from __future__ import annotations

import os

from pyrte._engine import prepare_tls
from pyrte.errors import PyrteError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.options import Options


def require_encryption(options: Options) -> None:
    """Take ofi out of the job's transports, and stop the job if this host could only send in the clear."""
    why = "--encrypt always" if options.encrypt == "always" else "no scheduler gave its hosts"
    allowed = [name for name in options.transports if name not in ("ofi", "verbs")]
    if len(allowed) < len(options.transports) and "tcp" not in allowed:
        raise PyrteError(
            f"this job is encrypted ({why}), and ofi cannot be. Add tcp to --transports; "
            "or if you trust the network, use --encrypt never"
        )
    options.transports = allowed
    try:
        prepare_tls()
    except PyrteError as error:
        raise PyrteError(f"this job is encrypted ({why}), but on {os.uname().nodename} {error}") from None
