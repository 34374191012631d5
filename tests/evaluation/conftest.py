import json
import shutil

import pytest

from jobs import score
from tests.evaluation.support import DRAW, WRITE, make_run, run_main

OBJECTS = [{"class": "kite", "count": 1}]
PLACED = [*OBJECTS, {"class": "cup", "count": 1, "position": ["left of", 0]}]
ROWS = [
    {"id": "007", "prompt_id": 3, "tag": "one", "include": OBJECTS, "prompt": "a kite, by a train."},
    {"id": "b", "prompt_id": 1, "tag": "one", "include": OBJECTS, "exclude": OBJECTS, "prompt": "一只风筝"},
    {"id": "test", "prompt_id": 20, "tag": "two", "include": PLACED, "prompt": "a cup left of a kite"},
    {"id": "d", "prompt_id": "04", "tag": "two", "include": OBJECTS, "exclude": None, "prompt": "NA"},
    {"id": "e", "prompt_id": 5, "tag": "two", "include": OBJECTS, "prompt": "2024-01-01"},
    {"id": "f", "prompt_id": 6, "tag": "two", "include": OBJECTS, "prompt": "blank"},
]
HOSTILE = '</script><img src=x onerror="document.title=\'run\'"><!-- \u2028 "REPORT_DATA"'
ROUGH_ROWS = [
    {"id": "../../up", "tag": "x", "prompt": "a_b"},
    {"id": "same", "tag": "x", "prompt": "refuse"},
    {"id": "same", "tag": "y", "prompt": HOSTILE},
    {"id": "same", "tag": "y", "prompt": "long " * 60},
    {"id": "a.b", "tag": "z", "prompt": "fine"},
    {"id": "<b>", "tag": "z", "prompt": "also fine"},
]
ANSWERS = [
    {"prompt": "say  Paris.", "answer": "paris", "other": "Rome"},
    {"prompt": "say 5", "answer": -5, "other": 5},
    {"prompt": "say kitten", "answer": ["mitten", "sitting"], "other": "kitten"},
    {"prompt": "say nothing"},
]


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    """Each is generated once, when it is first asked for."""
    root = tmp_path_factory.mktemp("runs")
    recipes = {
        "drawn": (ROWS, *DRAW, "samples=4"),
        "rough": (ROUGH_ROWS, *DRAW, "samples=2", "output.image_format=jpeg"),
        "swept": (ROWS, "-m", *DRAW, "samples=2", "dit.guidance=10,2", "dit.steps=4,8"),
        "answered": (ANSWERS, *WRITE),
    }
    return lambda name: root / name if (root / name).exists() else make_run(root / name, *recipes[name])


@pytest.fixture
def to(tmp_path):
    return tmp_path / "out"


def _copy_of(name):
    @pytest.fixture(name=name)
    def fixture(originals, tmp_path, capsys):
        copy = shutil.copytree(originals(name), tmp_path / name)
        capsys.readouterr()
        return copy

    return fixture


drawn, rough, swept, answered = map(_copy_of, ("drawn", "rough", "swept", "answered"))


@pytest.fixture
def scored(capsys):
    """Runs `jobs.score`, and gives its lines."""

    def run(directory, scorer, *options):
        capsys.readouterr()
        code = run_main(score, directory, *["--scorer", scorer] * bool(scorer), "--json", *options)
        lines = json.loads(capsys.readouterr().out)["scores"]
        assert code == 3 * any(line["failed"] + line["missing"] + line["unscored"] for line in lines)
        return lines

    return run
