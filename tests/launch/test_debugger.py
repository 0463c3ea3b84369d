"""pdb on any rank, driven through a pseudo-terminal."""

import os
import shlex
import subprocess
import sys
import threading
import time

import pytest
from harness import PYRTE

UP, LEFT, BACKSPACE, CTRL_C, CTRL_Z = "\x1b[A", "\x1b[D", "\x7f", "\x03", "\x1a"


def stops(comm, *ranks):
    secret = 100 + comm.rank
    if comm.rank in ranks:
        breakpoint()
    secret += 1000
    comm.Barrier()
    print("done", secret)


def test_a_prompt_with_line_editing_and_time_to_think(lab, terminal):
    terminal.pyrte("-n", 3, lab.script(stops, 1))
    assert terminal.command(f"p secret + 2x{BACKSPACE}") == 1
    terminal.expect("\n103\n")
    terminal.command(f"{UP}{LEFT}3")
    terminal.expect("\n133\n")
    terminal.command("p secr\t * 2")
    terminal.expect("\n202\n")
    terminal.command("where")
    terminal.prompt()
    assert "/pyrte/" not in terminal.text
    terminal.type("p never")
    terminal.expect("p never")
    time.sleep(4)  # a deadlock would have been found by now
    terminal.type(CTRL_C)
    terminal.expect("--KeyboardInterrupt--")
    terminal.command("p print(-secret), comm.recv()")
    terminal.expect("\n-101")
    time.sleep(4)
    terminal.type(CTRL_C)
    terminal.expect("KeyboardInterrupt", 2)
    terminal.prompt()
    terminal.type("next\rnext\rp secret\rcontinue\r")  # what is typed ahead outlasts a step
    assert terminal.finish() == 0
    assert {"1101", "done 1100", "done 1101", "done 1102"} <= set(terminal.lines)
    assert "deadlock" not in terminal.text and terminal.modes() == terminal.usual_modes


def take_turns(terminal, ranks):
    seen = []
    for _ in ranks:
        seen.append(terminal.command("p -secret"))
        terminal.expect(f"\n-{100 + seen[-1]}\n")
        assert terminal.command("continue") == seen[-1]
    assert sorted(seen) == list(ranks) and terminal.finish() == 0


@pytest.mark.parametrize(
    "wrapper", [(), ("sh", "-c", '"$@"; exit $?', "sh", sys.executable)], ids=["forked", "wrapped"]
)
def test_ranks_take_turns(lab, terminal, wrapper):
    terminal.pyrte("-n", 3, *wrapper, lab.script(stops, 0, 1, 2))
    take_turns(terminal, range(3))


def test_turns_on_other_nodes(lab, terminal, cluster):
    words = "salloc", "-Q", "-N3", *PYRTE, "--stdin", 1, lab.script(stops, 0, 1, 2)
    terminal.run(*words, cluster=cluster)
    take_turns(terminal, range(3))


def test_a_step_that_waits_for_another_stopped_rank_gives_up_its_turn(lab, terminal):
    def program(comm):
        breakpoint()
        comm.Barrier()
        print("done")

    terminal.pyrte("-n", 2, program)
    first = terminal.command("until 999")
    assert terminal.command("continue") != first
    assert terminal.command("continue") == first
    assert terminal.finish() == 0


def test_steps_stay_in_the_program(lab, terminal):
    script = lab.script(
        "from mpi4py import MPI\ninfo = MPI.Info.Create()\nbreakpoint()\ninfo.Set('a', 'b')\nprint('end')"
    )
    terminal.pyrte("-n", 1, script)
    terminal.prompt()
    terminal.type("step\r" * 8 + "continue\r")
    assert terminal.finish() == 0 and "end" in terminal.lines and "/pyrte/" not in terminal.text


def test_other_ranks_lines_go_above_the_prompt(lab, terminal):
    def program(comm):
        if comm.rank == 1:
            print("before")
            breakpoint()
            return
        while not os.path.exists("go"):
            time.sleep(0.01)
        print("meanwhile")

    terminal.pyrte("-n", 2, program)
    terminal.prompt()
    terminal.type("p 6 *")
    terminal.expect("p 6 *")
    (lab.folder / "go").touch()
    terminal.until(lambda: terminal.lines[-2:] == ["meanwhile", "[rank 1] (Pdb) p 6 *"])
    terminal.type(" 7\r")
    terminal.expect("\n42\n")
    terminal.command("continue")
    assert terminal.finish() == 0 and terminal.lines[0] == "before"


def test_redirected_output_has_nothing_of_the_debugger(lab, terminal):
    job = terminal.pyrte("-n", 2, lab.script(stops, 1), stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    take_turns(terminal, [1])
    result = job.result()
    assert (sorted(result.stdout.splitlines()), result.stderr) == (["done 1100", "done 1101"], "")


def test_threads_children_and_post_mortems(lab, terminal):
    def program(comm):
        import multiprocessing
        import pdb

        def stop(secret):
            pdb.set_trace()
            return secret

        if comm.rank == 1:
            for worker in (
                threading.Thread(target=stop, args=[11]),
                multiprocessing.get_context("fork").Process(target=stop, args=[22]),
            ):
                worker.start()
                worker.join()
            own = [sys.executable, "-c", "breakpoint(); pass"]  # it has commands of its own
            assert "(Pdb) 42" in subprocess.run(own, input="p 42\nc\n", text=True, capture_output=True).stdout
            try:
                (lambda secret: 1 / 0)(33)
            except ZeroDivisionError:
                pdb.post_mortem()

    terminal.pyrte("-n", 2, program)
    for secret in (11, 22, 33):
        assert terminal.command("p -secret") == 1
        terminal.expect(f"\n-{secret}\n")
        terminal.command("continue")
    assert terminal.finish() == 0


def test_threads_that_stop_at_once_take_turns(lab, terminal):
    def program(comm):
        import pdb

        def stop(secret):
            pdb.Pdb().set_trace()
            return secret

        for secret in (11, 22):
            threading.Thread(target=stop, args=[secret]).start()

    terminal.pyrte("-n", 1, "--stdin", "none", program)
    for count in (1, 2):
        terminal.command("p 'got', secret")
        terminal.expect("('got', ", count)
        terminal.command("continue")
    assert terminal.finish() == 0 and {"('got', 11)", "('got', 22)"} <= set(terminal.lines)


def test_pytest(lab, terminal):
    (lab.folder / "test_it.py").write_text(
        "from mpi4py import MPI\n"
        "def test_stops():\n    secret = 11\n    if MPI.COMM_WORLD.rank: breakpoint()\n    print('captured')\n"
        "def test_fails():\n    secret = 22\n    assert not MPI.COMM_WORLD.rank\n"
    )
    terminal.pyrte(
        "-n", 2, "-m", "pytest", "-q", "--pdb", "--show-capture=no", env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    )
    for secret in (11, 22):
        assert terminal.command("p -secret") == 1
        terminal.expect(f"\n-{secret}\n")
        terminal.command("continue")
    assert terminal.finish() == 1
    assert "1 failed, 1 passed" in terminal.text and not any(line.endswith("captured") for line in terminal.lines)


def test_ctrl_c_ends_the_job_once_it_goes_on(lab, terminal):
    def program(comm):
        if comm.rank == 0:
            print("got", input())
            breakpoint()
        try:
            comm.Barrier()
            print("waiting")
            time.sleep(600)
        finally:
            print("tidied")

    terminal.pyrte("-n", 2, program)
    terminal.type("this\r")
    terminal.command("continue")
    terminal.expect("waiting", 2)
    terminal.type(CTRL_C)
    assert terminal.finish() == 130 and terminal.text.count("tidied") == 2 and "got this" in terminal.lines


def test_a_failure_during_a_prompt_leaves_the_terminal_as_it_was(lab, terminal):
    def program(comm):
        if comm.rank:
            breakpoint()
        while not os.path.exists("go"):
            time.sleep(0.01)
        comm.Abort(7)

    terminal.pyrte("-n", 3, program)
    terminal.prompt()
    assert terminal.modes() != terminal.usual_modes
    (lab.folder / "go").touch()
    assert terminal.finish() == 7 and terminal.modes() == terminal.usual_modes


def test_the_background_and_ctrl_z(lab, terminal):
    command = shlex.join([*PYRTE, "-n", "2", str(lab.script(stops, 1))])
    terminal.run("sh", "-mc", f"{command} & read line; fg; echo suspended; read line; fg")
    terminal.expect("Bring the job to the foreground")
    terminal.prompt()
    assert terminal.modes() == terminal.usual_modes
    for last_key in (CTRL_Z, "continue\r"):
        terminal.type("\r")
        terminal.until(lambda: terminal.modes() != terminal.usual_modes)
        terminal.type(last_key)
        terminal.expect("suspended")
        terminal.until(lambda: terminal.modes() == terminal.usual_modes)
    assert terminal.finish() == 0 and "done 1101" in terminal.lines


@pytest.mark.parametrize("rank", [0, 1])
def test_without_a_terminal_the_error_says_what_to_do(lab, rank):
    script = lab.script(stops, rank)
    result = lab.pyrte("-n", 2, script).result()
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"stopped in the debugger at {script}:" in result.stderr and f"--stdin {rank}." in result.stderr
    assert (
        f"[rank {rank}] (Pdb) 10{rank}\n"
        in lab.pyrte("-n", 2, "--stdin", rank, script).succeed(60, "p secret\nc\n").stdout
    )
    lab.pyrte("-n", 2, script, env={"PYTHONBREAKPOINT": "0"}).succeed()


def test_under_srun(lab, cluster):
    script = lab.script(stops, 1)
    result = cluster.srun(lab, "-N2", script).result()
    assert result.returncode and "in the shell of salloc" in result.stderr and "--stdin 1" in result.stderr
    job = cluster.srun(lab, "-N2", "--stdin", 1, script)
    while job.line() != "[rank 1] (Pdb)":
        pass
    assert "101" in job.succeed(60, "p secret\nc\n").stdout.split()


def test_in_a_task_that_srun_runs_by_itself(lab, cluster):
    task = sys.executable, "-c", "from pyrte import MPI\nif MPI.COMM_WORLD.rank: breakpoint()\nMPI.COMM_WORLD.Barrier()"
    result = cluster.start(lab, "srun", "-N2", *task).result()
    assert result.returncode and "with srun --input 1." in result.stderr and "Traceback" not in result.stderr
    job = cluster.start(lab, "srun", "-N2", "--input", 1, *task)
    assert "[rank 1] (Pdb) \n42\n" in job.succeed(60, "p 6 * 7\nc\n").stdout
