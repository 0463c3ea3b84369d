"""The mpi4py package, as far as programs need it, where mpi4py is not installed."""

import sys

__version__ = "4.1.2"  # the interface that pyrte.MPI follows
__all__ = ["MPI"]  # noqa: F822


class Rc:
    """mpi4py's settings. pyrte honours `initialize` and `errors`."""

    initialize = threads = fast_reduce = recv_mprobe = True
    thread_level = "multiple"
    finalize = None
    irecv_bufsz = 32768
    errors = "exception"

    def __call__(self, **settings: object) -> None:
        for name, value in settings.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        if not hasattr(self, name):
            known = ", ".join(name for name in vars(Rc) if name[0] != "_")
            raise TypeError(f"mpi4py.rc has no setting {name!r}: expected one of {known}")
        vars(self)[name] = value


rc = Rc()
sys.modules[f"{__name__}.rc"] = rc  # type: ignore[assignment]


def get_config() -> dict[str, str]:
    return {}


def get_include() -> str:
    raise ImportError("pyrte's stand-in for mpi4py has no C interface: install mpi4py")
