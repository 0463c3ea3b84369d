"""The recipes of docs/notebooks.md, cell by cell in real kernels."""

import importlib.util
import json
import re
import sys

from harness import ROOT, require

BLOCKS = re.findall(r"```(?:python|json)\n(.*?)```", (ROOT / "docs/notebooks.md").read_text(), re.S)
START, ON_ALL_RANKS, STOP, KERNEL, POOL = BLOCKS
SLEEP = "import time\ntry: print('asleep', flush=True); time.sleep(600)\nexcept KeyboardInterrupt: print('woken')"
NOTEBOOK = """
    import json, sys
    from jupyter_client.manager import start_new_kernel

    def show(message):
        text = message["content"].get("text") or message["content"].get("data", {}).get("text/plain", "")
        print(text, end="")
        if "asleep" in text:
            manager.interrupt_kernel()

    manager, client = start_new_kernel(kernel_name=sys.argv[1], startup_timeout=100)
    for cell in json.load(sys.stdin):
        reply = client.execute_interactive(cell, output_hook=show, allow_stdin=False)["content"]
        assert reply["status"] == "ok", reply
    client.stop_channels()
    manager.shutdown_kernel()
"""


def run_cells(lab, kernel, *cells):
    require(importlib.util.find_spec("ipyparallel"), "needs ipyparallel")
    env = dict.fromkeys(("JUPYTER_DATA_DIR", "IPYTHONDIR"), str(lab.folder))
    return lab.start(sys.executable, lab.script(NOTEBOOK), kernel, env=env).succeed(110, json.dumps(cells)).stdout


def test_ipyparallel(lab):
    output = run_cells(lab, "python3", START, ON_ALL_RANKS, STOP)
    assert "pyrte: rank 0 has 3" in output and "pyrte: rank 1 has 3" in output


def test_futures_outlast_the_stop_button(lab):
    (lab.folder / "kernels/pyrte").mkdir(parents=True)
    (lab.folder / "kernels/pyrte/kernel.json").write_text(KERNEL)
    assert run_cells(lab, "pyrte", POOL, SLEEP, SLEEP, POOL).splitlines() == [
        "2 workers: 285",
        *["asleep", "woken"] * 2,
        "2 workers: 285",
    ]
