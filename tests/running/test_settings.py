import subprocess
import sys

import pytest
import yaml

from jobs import ROOT, generate
from jobs.plan.job import resolve
from jobs.plan.points import Invocation, expand
from tests.running.job import ENGINE, IMAGE, TEXT

AWKWARD = [
    "a cat, red",
    '"quoted" and \'not',
    "一只猫，红色",
    "${x} \\${y} ???",
    "null",
    "007",
    "a=b [c] {d}\r\nnext",
]


def job_for(*overrides, config_dirs=()):
    invocation = Invocation(overrides, config_dirs=config_dirs)
    return resolve(expand(invocation)[0], invocation)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ((), "text2img, img2img, img2text, text2text"),
        (("modality=text2video",), "img2img, img2text"),
        ((*IMAGE, "dit.stpes=3"), "Did you mean dit.steps?"),
        ((*IMAGE, "guidance=3"), "Did you mean dit.guidance?"),
        ((*IMAGE, "dit.steps=many"), "dit.steps=many"),
        ((*IMAGE, "dit.steps=1,2"), "Add -m"),
        ((*IMAGE, "dit.size=big"), "WIDTHxHEIGHT"),
        ((*IMAGE, "dit.guidance=nan"), "0 or more"),
        ((*IMAGE, "samples=0"), "from 1 to 100,000"),
        ((*IMAGE, "model=org/name"), "set ar.model or dit.model"),
        ((*IMAGE, "dit.engine=vllm"), "diffusers, omni, native"),
        ((*IMAGE, "topology=ar_dit", "bot_task=vanilla"), "think, recaption, think_recaption"),
        ((*IMAGE, "topology=dit", "bot_task=recaption"), "earlier run"),
        ((*TEXT, "bot_task=recaption"), "auto, vanilla, think"),
        ((*TEXT, "+topology=dit"), "Choose from: ar"),
        ((*TEXT, "a cat"), "key=value"),
        (("modality=text2img",), "demo"),
    ],
)
def test_wrong_settings_exit_2_briefly_and_write_nothing(job, overrides, named):
    job.write(1)
    code, output = job.run(*overrides)
    assert code == 2
    assert named in output
    assert len(output.splitlines()) <= 2
    assert not job.out.exists()


@pytest.mark.parametrize("text", AWKWARD)
@pytest.mark.parametrize("sweep", [False, True])
def test_text_settings_are_taken_literally(text, sweep):
    invocation = Invocation([*TEXT, f"prompt={text}", f"ar.system_prompt={text}"], sweep)
    [point] = expand(invocation)
    assert point.config.prompt == resolve(point, invocation).task.ar.system_prompt == text


def test_prompt_reaches_the_engine_unchanged(job):
    prompt = " ".join(AWKWARD)
    assert job.call(generate.main, *TEXT, f"prompt={prompt}", f"output.dir={job.out}", "seed=7").code == 0
    assert [(row["prompt"], row["text"]) for row in job.rows()] == [(prompt, f"{prompt}|7")]


def test_names_and_paths_are_not_retyped():
    overrides = [
        "data.path=数据 (1),a.csv",
        "data.prompt_column=007",
        "data.id_column=id",
        "slurm.time=2:00:00",
    ]
    config = expand(Invocation([*overrides, "ar.devices=1", "ar.options.a.b=2"]))[0].config
    assert (config.data.path, config.data.prompt_column) == ("数据 (1),a.csv", "007")
    assert (config.data.id_column, config.slurm.time) == (["id"], "2:00:00")
    assert (config.ar.devices, config.ar.options) == ([1], {"a": {"b": 2}})


def test_any_key_can_be_swept():
    overrides = [
        "dit.steps=range(1,3)",
        "data.path=甲.csv,b.csv",
        "dit.negative_prompt='a, b',''",
        "model=demo,sdxl",
    ]
    configs = [point.config for point in expand(Invocation(overrides, sweep=True))]
    assert len(configs) == 16
    assert {config.dit.steps for config in configs} == {1, 2}
    assert {config.data.path for config in configs} == {"甲.csv", "b.csv"}
    assert {config.dit.negative_prompt for config in configs} == {"a, b", ""}


@pytest.mark.parametrize(
    ("overrides", "topology", "bot_task"),
    [
        ((), "dit", "auto"),
        (("+bot_task=think",), "ar_dit", "think"),
        (("topology=ar_dit",), "ar_dit", "recaption"),
        (("model=hunyuan_image3",), "ar_dit", "think_recaption"),
        (("model=hunyuan_image3", "+topology=dit"), "dit", "auto"),
    ],
)
def test_topology_follows_the_task_unless_named(overrides, topology, bot_task):
    task = job_for(*IMAGE, *overrides).task
    assert (task.topology, task.preset.bot_task) == (topology, bot_task)


def test_command_line_beats_platform_beats_preset(tmp_path):
    (tmp_path / "model").mkdir()
    dit = {"engine": ENGINE, "steps": 1, "guidance": 1, "size": "8x8"}
    preset = {"dit": dit, "platforms": {"npu": {"dit": {"steps": 2, "guidance": 2}}}}
    (tmp_path / "model" / "mine.yaml").write_text(yaml.safe_dump(preset))
    job = job_for("modality=text2img", "model=mine", "platform=npu", "dit.guidance=3", config_dirs=[tmp_path])
    assert (job.task.dit.size, job.task.dit.steps, job.task.dit.guidance) == ("8x8", 2, 3)
    assert job.asked.dit.steps == 1


def test_cfg_prints_the_composed_settings(job):
    config = yaml.safe_load(job.run(*IMAGE, "dit.steps=3", "--cfg", "job").output)
    assert (config["modality"], config["dit"]["steps"]) == ("text2img", 3)


def test_help_errors_and_finished_jobs_import_no_torch(job):
    job.write(2)
    assert job.run(*TEXT).code == 0
    bad_combination = ["modality=text2text", "model=demo", "ar.engine=transformers", "ar.json_schema={}"]
    for arguments, code in ((["--help"], 0), (bad_combination, 2), (job.arguments(*TEXT), 0)):
        command = [sys.executable, "-X", "importtime", "-m", "jobs.generate", *arguments]
        ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
        assert ended.returncode == code
        assert "hydra" in imported
        assert "torch" not in imported
