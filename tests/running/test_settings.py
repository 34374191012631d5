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
        ((*IMAGE, "++dit.engine=vllm"), "diffusers, openai, omni, native"),
        ((*IMAGE, "topology=ar_dit", "bot_task=vanilla"), "think, recaption, think_recaption"),
        ((*IMAGE, "topology=dit", "bot_task=recaption"), "earlier run"),
        ((*TEXT, "bot_task=recaption"), "auto, vanilla, think"),
        ((*TEXT, "+topology=dit"), "Choose from: ar"),
        ((*TEXT, "a cat"), "key=value"),
        (("modality=text2img",), "demo"),
        ((*TEXT, "n=8"), "Did you mean samples?"),
        ((*TEXT, "ar.max_new_tokens=8"), "Did you mean ar.max_tokens?"),
        ((*TEXT, "--dry-run"), "Did you mean dry_run=true?"),
        ((*TEXT, "--output-dir", "out"), "Did you mean output.dir=VALUE?"),
        ((*TEXT, "--seed=3"), "Did you mean seed=3?"),
        ((*IMAGE, "dry_run=true", "dit.model="), "a hub id or a folder"),
        ((*IMAGE, "dry_run=true", "-m", "dit.model=a,b,"), "stray comma"),
        ((*IMAGE, "dry_run=true", "-m", "dit.revision=a,,b"), "stray comma"),
        ((*IMAGE, "dry_run=true", "-m", "dit.model='a','b',"), "stray comma"),
        ((*IMAGE, "dry_run=true", "-m", "dit.negative_prompt='a','b',"), "stray comma"),
        ((*TEXT, "ar.system_prompt_file=absent.txt"), "absent.txt is not a file"),
        ((*TEXT, "ar.system_prompt=Hi", "ar.system_prompt_file=a.txt"), "not both"),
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


def through_a_shell(line):
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"], text=True)
    return words.split("\0")[:-1]


@pytest.mark.parametrize(
    ("typed", "stops"),
    [
        (r'ar.stop=["\n"]', [["\n"]]),
        (r"""'ar.stop=["\n\nQ:", "\t", "50%0A"]'""", [["\n\nQ:", "\t", "50%0A"]]),
        (r"ar.stop='\r\n'", [["\r\n"]]),
        (r"""'ar.stop=["\\newline", "\boxed", "a\\"]'""", [[r"\newline", r"\boxed", "a\\"]]),
        (r"""'ar.stop=["\u3002", "\ud83d\ude00", "\ud83d"]'""", [["。", "😀", r"\ud83d"]]),
        (r"""-m 'ar.stop=[\n],["\\n"],[\boxed]'""", [["\n"], [r"\n"], [r"\boxed"]]),
    ],
)
def test_stop_texts_take_escapes(typed, stops):
    points = expand(generate.parse_arguments(through_a_shell(typed))[0])
    assert [point.config.ar.stop for point in points] == stops
    alone = [expand(Invocation([point.assignments[0].argument]))[0] for point in points]
    assert [point.config.ar.stop for point in alone] == stops


@pytest.mark.parametrize(
    ("typed", "key", "values"),
    [
        ("dit.model=ckpt-{100,200}", "model", ["ckpt-100", "ckpt-200"]),
        ("-m ++dit.steps={1..3}", "steps", [1, 2, 3]),
        ('dit.negative_prompt={"a, b","it\'s"}', "negative_prompt", ["a, b", "it's"]),
    ],
)
def test_expanded_braces_are_refused_with_commands_that_work(job, typed, key, values):
    def configured(*arguments):
        configs = yaml.safe_load_all(job.call(generate.main, *arguments, "--cfg", "job").output)
        return [config["dit"][key] for config in configs]

    arguments = through_a_shell(typed)
    code, output = job.run(*IMAGE, *arguments)
    assert code == 2
    sweep, override = (through_a_shell(line.rpartition(" write ")[2]) for line in output.splitlines())
    assert configured(*sweep) == values
    assert configured(arguments[-2], *override) == values[-1:]


def test_a_later_argument_overrides_a_base_command(job):
    shown = job.call(generate.main, "seed=1", "samples=2", "samples=2", "seed=3", "--cfg", "job").output
    assert yaml.safe_load(shown)["seed"] == 3


def test_a_system_prompt_file_is_known_by_its_text(job, tmp_path):
    job.write(1)
    (tmp_path / "system.txt").write_bytes("\ufeffBe brief.\r\n简短。\r\n".encode())
    code, output = job.run(*TEXT, "ar.system_prompt=system.txt")
    assert code == 2
    assert "ar.system_prompt_file=system.txt" in output
    assert job.run(*TEXT, "ar.system_prompt_file=system.txt").code == 0
    assert job.run(*TEXT, "ar.system_prompt=Be brief.\n简短。").code == 0
    (tmp_path / "system.txt").write_text("Be long.")
    code, output = job.run(*TEXT, "ar.system_prompt_file=system.txt")
    assert code == 2
    assert "'Be long.' now" in output
    (tmp_path / "system.txt").write_text("Be brief.", encoding="utf-16")
    assert "UTF-8" in job.run(*TEXT, "ar.system_prompt_file=system.txt").output


def test_a_typed_system_prompt_beats_the_presets_file(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "system.txt").write_text("The preset's.")
    preset = {"ar": {"system_prompt_file": str(tmp_path / "system.txt")}}
    (tmp_path / "model" / "mine.yaml").write_text(yaml.safe_dump(preset))
    for typed, text in (((), "The preset's."), (("ar.system_prompt=",), "")):
        assert job_for(*TEXT, "model=mine", *typed, config_dirs=[tmp_path]).task.system_prompt == text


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
    bad_combination = ["modality=text2text", "model=demo", "ar.engine=transformers", "ar.quantization=q"]
    for arguments, code in ((["--help"], 0), (bad_combination, 2), (job.arguments(*TEXT), 0)):
        command = [sys.executable, "-X", "importtime", "-m", "jobs.generate", *arguments]
        ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
        assert ended.returncode == code
        assert "hydra" in imported
        assert "torch" not in imported
