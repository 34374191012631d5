"""What is decided without vllm-omni: refusals, the deploy file, and what each request asks for."""

from dataclasses import replace

import pytest
import yaml
from PIL import Image

from pipelines.contract import Overrides, Request, Thought
from pipelines.engines import engine_kind
from pipelines.engines.omni import KIND, deployment, handover
from pipelines.engines.omni.inputs import Inputs
from pipelines.topology import steps_of
from prompt_utils.errors import RowError, SettingsError
from prompt_utils.hunyuan import Template
from prompt_utils.presets import find_preset
from tests.native.parity import variant
from tests.omni.checkpoint import SYSTEM_PROMPTS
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
        (["+dit.options.worker_extension_cls=my.Class"], "the engine's own"),
        (["+dit.options.unused_weights=value_head"], "must list prefixes"),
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


@pytest.mark.parametrize(
    ("pieces", "redrawn_from"),
    [
        (["A", "</think>", "<recaption>", "B", "</recaption>"], None),
        (["\nA\n", "</think>", "<recaption>", "B ", "</recaption>", "<answer>", "<boi>"], None),
        (["A", "</think>"], None),
        ([*"in the rain", "</think>", "<recaption>", "B", "</recaption>"], ("in the rain", "B")),
        (["A", "</think>", "<recaption>", "B"], ("A", "B")),
        (["A", "</think>", "<recaption>", "B", "<|endoftext|>"], ("A", "B")),
        (["A", *"</think>"], ("A", None)),
        (["A"], ("A", None)),
        (["A", *"<img>", "</think>"], (None, None)),
        (["A", "<img>", "</think>"], (None, None)),
    ],
)
def test_kv_is_handed_over_only_where_the_image_stage_rebuilds_the_same_tokens(pieces, redrawn_from):
    """The others get what a `dit` run would make of the stored thought."""
    template = Template(PARITY, find_preset("img2img", "think_recaption"), "")
    written = [id for piece in pieces for id in template.vocabulary.encode_all(piece)]
    expected = {}
    if redrawn_from:
        stored = inputs_for("topology=dit").prompt(request(thought=Thought(*redrawn_from)))
        expected = stored["extra"] | {handover.RECOMPUTE: True}
    assert handover.decide(template, "".join(pieces), written) == expected


def test_devices_beyond_the_visible_ones_are_refused():
    task = task_for(FIXED)
    rendered = deployment.render(task, 128)
    deployment.require_devices(task, rendered, "cuda", 8)
    with pytest.raises(SettingsError, match=r"dit.devices=\[4, 5, 6, 7\], but this worker sees 4"):
        deployment.require_devices(task, rendered, "cuda", 4)
    own = rendered | {"platforms": {"npu": {"stages": [{"stage_id": 0, "runtime": {"devices": "7,8"}}]}}}
    deployment.require_devices(task, own, "cuda", 8)
    with pytest.raises(SettingsError, match=r"deploy_config gives the ar stage \[7, 8\]"):
        deployment.require_devices(replace(task, deploy_config="own.yaml"), own, "npu", 8)


def test_only_a_deployment_that_spans_nodes_may_use_the_network():
    assert deployment.is_one_node(deployment.render(task_for(FIXED), 128))
    spanning = task_for(FIXED, "ar.options.distributed_executor_backend=ray")
    assert not deployment.is_one_node(deployment.render(spanning, 128))


@pytest.mark.parametrize("engine", ["omni", "native"])
def test_samples_that_would_all_be_equal_are_refused(engine, tmp_path):
    greedy = variant(tmp_path, generation={"do_sample": False})

    def preview(*overrides, folder):
        task = task_for(
            "modality=text2text", f"ar.engine={engine}", "ar.system_prompt=", *overrides, folder=folder
        )
        return engine_kind(engine).preview(replace(task, needs_variety=True), request())

    assert preview(folder=PARITY) and preview("ar.temperature=0.7", folder=greedy)
    for overrides, folder in (((), greedy), (("ar.top_k=1",), PARITY)):
        with pytest.raises(SettingsError, match=r"ar\.temperature"):
            preview(*overrides, folder=folder)


@pytest.mark.parametrize("engine", ["omni", "native"])
def test_the_default_job_takes_the_checkpoints_system_prompt(engine, tmp_path):
    (variant(tmp_path) / "system_prompt.py").write_text(SYSTEM_PROMPTS)
    task = task_for(f"ar.engine={engine}", f"dit.engine={engine}", folder=tmp_path)
    assert task.preset.bot_task == "think_recaption"
    for step in steps_of(task):
        assert step.kind.preview(step.task, request()).startswith("<|startoftext|>Look, ")
