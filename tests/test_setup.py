"""`scripts/setup` in a copy of its own, with stand-ins for Python and nvidia-smi that install nothing."""

import shutil
import subprocess
import sys

import pytest

from jobs import ROOT

# It runs `-c` on the real Python under another version number. Its pip refuses the project if too old.
PYTHON = """#!/bin/bash
case "$*" in
  "-c "*) exec {real} -S -c "import sys; sys.version_info = (3, {minor}); $2" ;;
  "-m venv "*) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
  "-m pip show "*) exit 1 ;;
  "-m pip install -q -e "*) (({minor} >= 11)) ;;
esac
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "bin").mkdir()
    for name in ("scripts/setup", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path / name)
    for tool in ("bash", "cat", "cksum", "cp", "dirname", "mkdir", "mv"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    return tmp_path


def put_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def put_python(path, minor):
    put_program(path, PYTHON.format(real=sys.executable, minor=minor))


def set_up(project, **environment):
    environment["PATH"] = str(project / "bin")
    return subprocess.run([project / "scripts/setup"], env=environment, capture_output=True, text=True)


def test_too_old_a_python_leaves_no_venv_and_a_newer_one_is_found(project):
    put_python(project / "bin/python3", 9)
    ended = set_up(project)
    assert ended.returncode == 2 and "PYTHON=python3.12" in ended.stderr
    assert not (project / ".venv").exists()
    put_python(project / "bin/python3.12", 12)
    assert set_up(project).returncode == 0


def test_a_venv_from_too_old_a_python_is_set_aside(project):
    put_python(project / ".venv/bin/python", 9)
    put_python(project / "my pythons/python", 12)
    assert set_up(project, PYTHON=str(project / "my pythons/python")).returncode == 0
    assert len(list(project.glob(".venv-old-*/bin/python"))) == 1


@pytest.mark.parametrize(
    ("cards", "is_warned"),
    [("550.54.15, 9.0", True), ("580.65.06, 7.0", True), ("580.65.06, 10.0\n580.65.06, 10.0", False)],
)
def test_a_gpu_that_this_torch_cannot_use_is_named(project, cards, is_warned):
    put_python(project / "bin/python3", 11)
    put_program(project / "bin/nvidia-smi", f"#!/bin/bash\necho '{cards}'")
    ended = set_up(project)
    assert ended.returncode == 0
    assert ("needs NVIDIA driver 580" in ended.stderr) == is_warned
