"""pyrte inside Apptainer, under srun, with the modes that users have on clusters."""

import shutil

import pytest
from cluster import PLUGIN
from harness import ROOT, require, require_programs
from mpi_libraries import assert_one_world, library, on  # noqa: F401
from test_network import exchange
from test_slurm import CUS, PRINT_SIZE, SWITCHES, check_locality

IMAGE = ROOT / "containers/pyrte.sif"
pytestmark = [pytest.mark.container, pytest.mark.timeout(400)]


@pytest.fixture(autouse=True)
def image():
    require_programs("apptainer")
    require(IMAGE.exists(), "needs the image: run containers/build.sh")


@pytest.mark.parametrize(("pmi", "isolation"), [("--mpi=none", []), ("--mpi=pmi2", ["--contain", "--pid"])])
def test_one_world_with_shared_memory_between_containers(lab, cluster, pmi, isolation):
    def in_containers(script):
        """As code, since --contain hides this folder."""
        srun = ["srun", "-w", "n[2-3]", "--ntasks-per-node=2", pmi, f"--task-prolog={PLUGIN}"]
        container = ["apptainer", "--silent", "exec", "--userns", *isolation, IMAGE]
        home = {"PYRTE_HOME": None} if isolation else {}
        return cluster.start(lab, *srun, *container, "python", "-m", "pyrte", "-c", script.read_text(), env=home)

    in_containers(lab.script(check_locality, SWITCHES, CUS)).succeed(180)
    output = in_containers(lab.script(exchange)).succeed(180).stdout
    assert '[1, "sm", null, "used"], [2, "tcp", "eth0", "used"]' in output


@on(["mpich", "openmpi"])
def test_a_compiled_program(lab, cluster, library):  # noqa: F811
    binds = f"{library.prefix},{library.folder}"
    srun = ["srun", "-w", "n[2-3]", "--ntasks-per-node=2"]
    container = ["apptainer", "--silent", "exec", "--userns", "--bind", binds, IMAGE]
    # Containers in user namespaces of their own cannot read each other's memory.
    env = library.between_nodes | {"OMPI_MCA_smsc": "^cma", "MPIR_CVAR_CH4_CMA_ENABLE": "0"}
    job = cluster.start(lab, *srun, *container, "python", "-m", "pyrte", library.program, env=env)
    assert assert_one_world(job.succeed(180), 4) == ["n2", "n2", "n3", "n3"]


def test_the_definition_that_users_copy(lab):
    (lab.folder / "app.py").write_text(PRINT_SIZE)
    shutil.copy(IMAGE, lab.folder)
    lab.start("apptainer", "build", "--fakeroot", "app.sif", ROOT / "containers/app.def").succeed(300)
    assert lab.start("apptainer", "run", "--userns", "app.sif", env={"PYRTE_N": "3"}).succeed().stdout == "3\n" * 3
