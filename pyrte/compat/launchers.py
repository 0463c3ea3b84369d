"""Other MPI launchers, as the environment shows them."""

from __future__ import annotations

import os

from pyrte.errors import PyrteError


def _launcher_variable() -> str | None:
    """A variable by which an MPI library would reach a launcher other than srun. pyrte's own are not in os.environ."""
    by_slurm = "PMI_JOBID" in os.environ and "MPI_LOCALNRANKS" not in os.environ  # the second is Hydra's
    names = ["PMI_PORT", "PALS_APID"] + ["PMI_FD"] * (not by_slurm)
    if not os.environ.get("PMIX_NAMESPACE", "").startswith("slurm."):
        names.append("PMIX_RANK")
    return next((name for name in names if name in os.environ), None)


def refuse_other_launcher() -> None:
    """Each of that launcher's processes would be a whole job, or a world of one."""
    variable = _launcher_variable()
    size = os.environ.get("OMPI_COMM_WORLD_SIZE" if variable == "PMIX_RANK" else "PMI_SIZE", "several")
    if variable is not None and size != "1":
        raise PyrteError(
            f"another MPI launcher started this as one of {size} processes ({variable} is set), and pyrte cannot make "
            "one world of them. Use `python -m pyrte -n N app.py` in place of mpiexec or mpirun."
        )


def forget_launcher() -> None:
    """An MPI program that a rank starts must not join the launcher or the Slurm step further out."""
    for name in list(os.environ):
        if name.startswith(("PMI_", "PMIX_", "PALS_", "MPI_LOCAL")) and not name.startswith("PMIX_MCA_"):
            del os.environ[name]
