"""Which of the user's limits an error comes from."""

import errno

_ADVICE = {
    errno.EAGAIN: "too many processes: raise `ulimit -u`",
    errno.EMFILE: "too many open files: raise `ulimit -n`",
    errno.ENOMEM: "out of memory: see `ulimit -v` and the job's memory limit",
}


def explain(error: Exception) -> str:
    return _ADVICE.get(getattr(error, "errno", 0), str(error))
