"""`scripts/gpu-check`, rehearsed on the CPU so that it still works when someone has a card."""

import os
import re
import subprocess
import sys
import time
import venv
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from tests.gpu import steps
from tests.gpu.machine import ROOT

pytestmark = pytest.mark.slow
NAMES = [step.name for step in (*steps.TESTS, *steps.BENCHMARKS)]
NOT_INSTALLED = """
from importlib import metadata
find = metadata.Distribution.from_name
metadata.Distribution.from_name = lambda name: find("not-installed" if name == "genbatch" else name)
"""


def check(folder, *arguments, python=sys.executable, **environment):
    """The exit code, what was printed, and each step's verdict and detail."""
    command = [ROOT / "scripts/gpu-check", "--log", "check.log", *arguments]
    environment = os.environ | {"PYTHON": str(python)} | environment
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    rows = re.findall(
        r"^\| (.+?) \| (passed|skipped|FAILED|TIMED OUT) \| \d+ \| (.*) \|$", ended.stdout, re.M
    )
    return ended.returncode, ended.stdout + ended.stderr, {name: rest for name, *rest in rows}


def test_the_rehearsal_passes_every_step_in_a_checkout_that_is_not_installed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NOT_INSTALLED)
    code, printed, rows = check(tmp_path, "--rehearse", "--minutes=40", PYTHONPATH=str(tmp_path))
    assert {name: verdict for name, (verdict, _) in rows.items()} == dict.fromkeys(NAMES, "passed"), printed
    assert code == 0 and "genbatch is faster" in printed and "FP8's error" in printed
    assert "PASSED" in (tmp_path / "check.log").read_text()


def test_a_bare_python_is_told_what_it_lacks_and_every_step_is_tried(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    bare = {"python": tmp_path / "bare/bin/python", "PYTHONPATH": ""}
    code, printed, rows = check(tmp_path, "--rehearse", **bare)
    assert code == 1 and re.search("- Not installed .*diffusers, .*pytest", printed)
    assert list(rows) == NAMES
    assert all(verdict == "FAILED" and "No module named" in detail for verdict, detail in rows.values())
    code, printed, _ = check(tmp_path, **bare)
    assert code == 2 and "has no torch" in printed


@pytest.mark.skipif(sys.platform != "linux", reason="a Mac's GPU cannot be hidden")
def test_without_a_gpu_it_says_so_and_reports_no_success(tmp_path):
    code, printed, rows = check(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert code == 2 and "can use no GPU" in printed and not rows


def test_an_interrupted_check_ends_its_steps_and_still_reports(tmp_path):
    command = [ROOT / "scripts/gpu-check", "--rehearse", "--only=compiling", "--log", tmp_path / "check.log"]
    running = psutil.Popen(command, env=os.environ | {"PYTHON": sys.executable}, stdout=subprocess.PIPE)
    while not (tmp_path / "check.log").exists() or not (started := running.children()):
        assert running.poll() is None
        time.sleep(0.1)
    running.terminate()
    assert b"- Interrupted." in running.communicate()[0] and running.returncode == 1
    assert not any(step.is_running() for step in started)


@pytest.mark.parametrize(
    ("code", "verdict", "detail"),
    [
        (
            "def test_a(): assert 1 == 2\ndef test_b(): pass",
            "FAILED",
            "1 failed, first test_a: assert 1 == 2, 1 passed",
        ),
        ("import absent", "FAILED", "No module named 'absent'"),
        ("import os\ndef test_a(): os._exit(3)", "FAILED", "test_a"),
        ("import pytest\ndef test_a(): pytest.skip('no card')", "skipped", "1 skipped (no card)"),
        ("", "FAILED", "no tests ran"),
    ],
)
def test_a_step_says_what_became_of_it(tmp_path, code, verdict, detail):
    (file := tmp_path / "test_step.py").write_text(code)
    step = steps.Tests("step", str(file))
    outcome = steps.run_tests(step, ["-v"], os.environ, time.monotonic() + 600, tmp_path / "step")
    assert outcome.verdict == verdict and detail in outcome.detail


def test_a_step_that_hangs_is_ended_with_its_children(tmp_path, monkeypatch):
    started = tmp_path / "pid"
    (file := tmp_path / "test_step.py").write_text(f"""
import pathlib, subprocess
def test_hang():
    child = subprocess.Popen(["sleep", "600"])
    pathlib.Path({str(started)!r}).write_text(str(child.pid))
    child.wait()
""")
    # The deadline passes as soon as the child runs.
    clock = SimpleNamespace(monotonic=lambda: 2 * bool(started.exists() and started.read_text()))
    monkeypatch.setattr(steps, "time", clock)
    outcome = steps.run_tests(steps.Tests("step", str(file)), ["-v"], os.environ, 1, tmp_path / "step")
    assert outcome.verdict == "TIMED OUT" and "test_hang" in outcome.detail
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(started.read_text()))
        psutil.wait_procs([child], timeout=5)
        assert child.status() == psutil.STATUS_ZOMBIE
