import os
import subprocess
import sys

import pytest

from jobs import ROOT
from jobs.store import Run, progress_of


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo_offline_beside_a_users_own_packages(tmp_path, origin):
    def pip(*arguments):
        subprocess.run([sys.executable, "-m", "pip", "-q", *arguments, "--no-deps"], check=True)

    site, project = tmp_path / "site", tmp_path / "project"
    if origin == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
    pip("install", next(tmp_path.glob("*.whl"), f"git+file://{ROOT}"), "--target", site)
    (project / "jobs").mkdir(parents=True)
    for theirs in ("jobs/__init__.py", "conf.py"):
        (project / theirs).write_text("raise SystemExit('this belongs to the user')")

    environment = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    command = [site / "bin" / "genbatch", "generate", "+modality=text2img"]
    subprocess.run(command, cwd=project, env=environment, check=True)
    [run] = map(Run.open, (project / "outputs").iterdir())
    assert run.manifest.data["path"].startswith(str(site))
    assert progress_of(run).done == run.manifest.rows
