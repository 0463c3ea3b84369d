"""The lock-free queues, compiled alone, under ThreadSanitizer."""

import os
import subprocess

import pytest
from harness import ROOT, require, require_programs


def stress(folder, header, queue):
    require_programs("cc", "setarch")
    (folder / "queues.h").write_text(header)
    flags = ["-std=gnu11", "-O1", "-Wall", "-Wextra", "-Werror", "-fsanitize=thread", f"-I{folder}"]
    built = subprocess.run(
        ["cc", *flags, ROOT / "tests/engine/queues_stress.c", "-o", folder / "stress"], capture_output=True, text=True
    )
    require("tsan" not in built.stderr, "needs ThreadSanitizer's library")
    assert built.returncode == 0, built.stderr
    command = ["setarch", "--addr-no-randomize", folder / "stress", queue]  # older sanitizers need fixed addresses
    environment = os.environ | {"TSAN_OPTIONS": "halt_on_error=1", "LD_PRELOAD": ""}  # it cannot join another sanitizer
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize("queue", ["ring", "inbox"])
def test_no_race_and_no_loss(tmp_path, queue):
    result = stress(tmp_path, (ROOT / "ext/queues.h").read_text(), queue)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("queue", ["ring", "inbox"])
def test_the_stress_notices_weaker_ordering(tmp_path, queue):
    weakened = (ROOT / "ext/queues.h").read_text().replace("memory_order_release", "memory_order_relaxed")
    assert "data race" in stress(tmp_path, weakened, queue).stderr
