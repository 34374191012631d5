"""What is decided without vllm-omni: refusals, the deploy file, and what each request asks for."""

import pytest
import yaml
from PIL import Image

from pipelines.contract import Overrides, Request, Result, Thought
from pipelines.engines.omni import KIND, deployment
from pipelines.engines.omni.engine import judge_handover
from pipelines.engines.omni.inputs import Inputs
from pipelines.topology import steps_of
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.hunyuan import Template
from prompt_utils.presets import find_preset
from tests.omni.tasks import PARITY, task_for

FIXED = "dit.size=256x256"


def inputs_for(*overrides):
    task = task_for("ar.system_prompt=Draw.", *overrides)
    return Inputs(task, Template(PARITY, task.preset, task.system_prompt))


def request(prompt="a cat", **fields):
    return Request((0, 0), 7, prompt, **fields)


@pytest.mark.parametrize(
    ("overrides", "passes"),
    [
        ([FIXED], 1),
        ([FIXED, "bot_task=think"], 1),
        (["modality=img2img"], 1),
        ([], 2),
        (["dit.size=auto"], 2),
        (["modality=img2img", "bot_task=think"], 2),
        ([FIXED, "+ar.options.kv_reuse=false"], 2),
        ([FIXED, "dit.model=someone/finetune"], 2),
    ],
)
def test_stages_are_joined_only_where_the_chosen_size_is_drawn(overrides, passes):
    assert len(steps_of(task_for(*overrides))) == passes


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trust_remote_code=false"], "trust_remote_code=true"),
        (["dit.negative_prompt=blur"], "dit.negative_prompt"),
        (["dit.dtype=float16"], "bfloat16 only"),
        (["ar.stop=[x]"], "ar.stop"),
        (["modality=img2img", "dit.batch_size=2"], "dit.batch_size=1"),
        (["+ar.options.final_output=false"], "fixed by the topology"),
        (["+dit.options.engine_args.model_stage=AR"], "fixed by the topology"),
        (["+ar.options.max_num_seqs=4"], "Use ar.batch_size"),
        (["+ar.options.tensor_parallel_size=2"], "asks for 2 devices"),
        (["+dit.options.cfg_parallel_size=3"], "asks for 3 devices"),
        (["+ar.options.connector=rdma"], "needs a name"),
        (["+ar.options.stage_init_timeout=soon"], "seconds"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(overrides, message):
    with pytest.raises(SettingsError, match=message):
        task_for(*overrides)


def test_the_native_engine_inherits_nothing_of_omnis_deployment():
    task = task_for("ar.engine=native", "dit.engine=native", "platform=xpu", "ar.system_prompt=Draw.")
    for stage in task.stages.values():
        assert (stage.devices, stage.options, stage.quantization) == (None, {}, None)


def test_tensor_parallelism_takes_the_devices_that_other_parallelism_leaves():
    task = task_for(FIXED, "ar.devices=[0,1]", "dit.devices=[2,3,4,5]", "+dit.options.cfg_parallel_size=2")
    ar, dit = deployment.render(task, 128)["stages"]
    assert (ar["devices"], ar["tensor_parallel_size"]) == ("0,1", 2)
    assert dit["parallel_config"] == {
        "enable_expert_parallel": True,
        "cfg_parallel_size": 2,
        "tensor_parallel_size": 2,
    }


def test_the_whole_start_up_outlasts_each_stages_time_out():
    task = task_for(FIXED, "+dit.options.stage_init_timeout=9000")
    assert deployment.timeouts(task) == {"stage_init_timeout": 9000, "init_timeout": 18000}
    assert "init_timeout" not in yaml.safe_dump(deployment.render(task, 128))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ({"pipeline": "hunyuan_image3_dit"}, "no ar stage. Set topology=dit"),
        ({"pipeline": "bagel"}, "Choose from"),
        ({"stages": [{"stage_id": 0, "final_output_type": "image"}]}, "final_output_type"),
        ({"platforms": {"npu": {"stages": [{"stage_id": 1, "input_sources": []}]}}}, "input_sources"),
        ({"stages": [{"stage_id": 2}]}, "stage 2"),
        ({"base_config": "own.yaml"}, "build on itself"),
        ({"base_config": "absent.yaml"}, "Cannot read"),
    ],
)
def test_a_bad_deploy_file_is_refused_also_when_it_is_only_a_base(tmp_path, file, message):
    (tmp_path / "base.yaml").write_text(yaml.safe_dump(file))
    (tmp_path / "own.yaml").write_text("base_config: base.yaml")
    with pytest.raises(SettingsError, match=message):
        task_for(FIXED, f"deploy_config={tmp_path / 'own.yaml'}")


def test_a_typed_setting_that_a_deploy_file_would_overrule_is_refused(tmp_path):
    (tmp_path / "own.yaml").write_text(yaml.safe_dump({"stages": [{"stage_id": 0}, {"stage_id": 1}]}))
    assert task_for(FIXED, f"deploy_config={tmp_path / 'own.yaml'}", "ar.options.stage_init_timeout=9").ar
    with pytest.raises(SettingsError, match=r"overrule dit\.devices"):
        task_for(FIXED, f"deploy_config={tmp_path / 'own.yaml'}", "dit.devices=[0]")


def test_preview_shows_the_prompt_the_stops_and_the_deploy_file():
    shown = KIND.preview(task_for(FIXED, "ar.system_prompt=Draw."), request())
    text, _, file = shown.partition("\n\nDeploy file:\n")
    assert text.endswith("Draw.\n\nUser: a cat\n\nAssistant: <think>\nStops: </recaption> <|endoftext|>")
    assert yaml.safe_load(file)["connectors"] == {"kv": {"name": "SharedMemoryConnector"}}


def test_preview_of_the_image_stage_shows_a_stored_thought():
    shown = KIND.preview(task_for("topology=dit"), request(thought=Thought("Hm.", "A cat.")))
    assert "Assistant: <think>Hm.</think><recaption>A cat.</recaption><answer><boi><img_size_256>\n" in shown


def test_sampling_is_the_checkpoints_unless_the_job_or_the_row_says_otherwise():
    inputs = inputs_for(FIXED)
    ar, dit = inputs.ar_parameters(request()), inputs.dit_parameters(request())
    assert [ar[key] for key in ("seed", "temperature", "top_k", "max_tokens")] == [7, 0.6, 1024, 2048]
    assert [dit[key] for key in ("seed", "guidance_scale", "num_inference_steps")] == [7, 2.5, 50]
    inputs = inputs_for(FIXED, "ar.temperature=0", "dit.guidance=4", "dit.steps=9")
    dit = inputs.dit_parameters(request(overrides=Overrides(guidance=0.0)))
    assert inputs.ar_parameters(request())["temperature"] == 0
    assert (dit["guidance_scale"], dit["num_inference_steps"]) == (0, 9)


def test_a_size_is_the_rows_then_the_jobs_then_the_thoughts_then_the_input_images():
    fields = {"images": [Image.new("RGB", (10, 40))]}
    editing = ("modality=img2img", "topology=dit")
    assert inputs_for(*editing).size(request(**fields)) == (128, 512)
    fields["thought"] = Thought(size=(320, 192))
    assert inputs_for(*editing).size(request(**fields)) == (320, 192)
    assert inputs_for(*editing, FIXED).size(request(**fields)) == (256, 256)
    assert inputs_for(*editing, FIXED).size(request(**fields, overrides=Overrides((512, 128)))) == (512, 128)


def test_rich_inputs_reach_the_prompt_intact_and_unshared():
    rich = {"prompt_token_ids": [1, 2], "additional_information": {"a": [1]}, "mm_processor_kwargs": {"b": 2}}
    prompt = inputs_for("modality=text2text").prompt(request(rich_inputs=rich))
    assert prompt == {"prompt": "a cat", **rich}
    assert all(prompt[key] is not rich[key] for key in rich)


@pytest.mark.parametrize(
    ("overrides", "fields", "message"),
    [
        ([FIXED], {"prompt": "an <img> tag"}, "would obey <img>"),
        (["topology=dit"], {"thought": Thought("a <boi>")}, "would obey <boi>"),
        (["topology=dit"], {"prompt": "x" * 23000}, "prompt too long"),
        (["topology=dit"], {"overrides": Overrides(negative_prompt="blur")}, "negative_prompt"),
        (["topology=dit"], {"rich_inputs": {"mm_processor_kwargs": {"a": 1}}}, "would drop it"),
        ([FIXED], {"rich_inputs": {"prompt_token_ids": [1]}}, "would drop it"),
        ([FIXED], {"messages": [{"role": "user", "content": "a"}] * 2}, "single user turn"),
        (["modality=text2text"], {"rich_inputs": {"prompt_token_ids": [-1]}}, "integers from 0"),
        (["modality=text2text"], {"rich_inputs": {"prompt_token_ids": [313]}}, "one <img> for each"),
        (["modality=text2text"], {"rich_inputs": {"additional_information": "x"}}, "mapping"),
    ],
)
def test_a_row_that_the_engine_would_misread_fails(overrides, fields, message):
    with pytest.raises(RowError, match=message):
        inputs_for(*overrides).prompt(request(**fields))


def handed_over(reply, spelled_out="", **fields):
    """The warnings for a reply, of which `spelled_out` was generated letter by letter."""
    template = Template(PARITY, find_preset("img2img", "think_recaption"), "")
    written = [*spelled_out.encode(), *template.vocabulary.encode_all(reply)]
    result = Result((0, 0), reply=spelled_out + reply, recaption=template.parse(reply, cut=False).recaption)
    judge_handover(result, template, request(**fields), written)
    return [warning.partition(":")[0] for warning in result.warnings]


def test_a_handover_that_upstream_gets_wrong_is_never_silent():
    whole = "A</think><recaption>B</recaption>"
    assert handed_over(whole) == []
    assert handed_over(whole, spelled_out="the thing in the rain") == ["reused KV misaligned"]
    assert handed_over("A</think><recaption>B") == ["rewrite not drawn"]
    with pytest.raises(RowError, match="reasoning never closed"):
        handed_over("A", images=[Image.new("RGB", (8, 8))])
