"""Our ids and deploy files, against vllm-omni's own builder and loader."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from pipelines.contract import Request, Thought
from pipelines.engines.omni import deploy_file, deployment
from pipelines.engines.omni.inputs import Inputs
from pipelines.topology import steps_of
from prompt_utils.hunyuan import FILES, Template
from prompt_utils.presets import PRESETS
from tests.omni.tasks import task_for

pytestmark = pytest.mark.omni

TASKS = {"text2img": "t2i", "img2img": "it2i", "img2text": "i2t", "text2text": "t2t"}
# vllm-omni has vanilla for text2img only.
SHARED = [
    preset for preset in PRESETS.values() if preset.bot_task != "vanilla" or preset.modality == "text2img"
]


@pytest.fixture(scope="module")
def bare(checkpoint, tmp_path_factory):
    """Without a system_prompt.py, so that vllm-omni's own prompts are used."""
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("bare")
    for name in FILES[:-1]:
        (folder / name).symlink_to(checkpoint / name)
    return folder, PreTrainedTokenizerFast.from_pretrained(checkpoint)


@pytest.mark.parametrize("preset", SHARED, ids=lambda preset: f"{preset.modality}-{preset.bot_task}")
def test_ids_and_stops_equal_vllm_omnis(bare, preset):
    from vllm_omni.diffusion.models.hunyuan_image3.prompt_utils import build_ar_prompt_inputs

    folder, tokenizer = bare
    template, prompt = Template(folder, preset), "A tram in the rain. 请画 ☂"
    for images, size in ((1, "auto"), (3, "1024x1024")):
        theirs = build_ar_prompt_inputs(
            prompt,
            task=TASKS[preset.modality],
            bot_task=None if preset.bot_task == "auto" else preset.bot_task,
            sys_type=None if preset.bot_task == "vanilla" else "en_unified",
            num_images=images,
            tokenizer=tokenizer,
            image_size=size,
        )
        placeholders = [template.placeholder()] * images * preset.takes_images
        ours = template.text_prompt if preset.sections else template.conversation
        assert list(ours(prompt, placeholders).ids) == theirs.prompt_token_ids
        if preset.draws:
            stops = template.decoding(picks_size=size == "auto").stop_ids
            assert list(stops) == [*theirs.stop_token_ids, template.vocabulary["<|endoftext|>"]]


def loaded(checkpoint, tmp_path, rendered):
    """Each stage's type and device count, as vllm-omni resolves them."""
    from vllm_omni.config.resolver import resolve_omni_config

    path = tmp_path / "deploy.yaml"
    path.write_text(yaml.safe_dump(rendered))
    resolution = resolve_omni_config(
        str(checkpoint),
        trust_remote_code=True,
        deploy_config_path=str(path),
        cli_overrides=None,
        stage_overrides=None,
        strategy_config_path=None,
    )
    return [
        (stage.stage_type, stage.parallel_config.tensor_parallel_size, stage.runtime_config.devices)
        for stage in resolution.stage_configs
    ]


@pytest.mark.parametrize("platform", ["cuda", "rocm", "npu", "xpu"])
@pytest.mark.parametrize("topology", ["ar", "dit", "ar_dit"])
@pytest.mark.parametrize("size", ["auto", "1024x1024"])
def test_every_deployment_is_accepted_by_vllm_omnis_loader(checkpoint, tmp_path, platform, topology, size):
    overrides = (f"platform={platform}", f"topology={topology}", f"dit.size={size}")
    for step in steps_of(task_for(*overrides, folder=checkpoint)):
        expected = [
            ({"ar": "llm", "dit": "diffusion"}[name], len(stage.devices), ",".join(map(str, stage.devices)))
            for name, stage in step.task.stages.items()
        ]
        assert loaded(checkpoint, tmp_path, deployment.render(step.task, 32)) == expected


def test_the_shipped_two_stage_file_also_serves_each_stage_alone(checkpoint, tmp_path):
    shipped = Path(find_spec("vllm_omni").origin).parent / "deploy/hunyuan_image_3_moe.yaml"
    task = task_for(f"deploy_config={shipped}", "dit.size=1024x1024", folder=checkpoint)
    ar, dit = ("llm", 2, "0,1"), ("diffusion", 2, "2,3")
    assert loaded(checkpoint, tmp_path, deploy_file.load(task)) == [ar, dit]
    assert loaded(checkpoint, tmp_path, deploy_file.load(replace(task, dit=None))) == [ar]
    assert loaded(checkpoint, tmp_path, deploy_file.load(replace(task, ar=None))) == [dit]


@pytest.mark.parametrize("sections", [("Hm.", "A cat."), ("Hm.", None), (None, "A cat."), (None, None)])
def test_the_image_stage_rebuilds_our_sequence_from_a_stored_thought(bare, sections):
    from vllm_omni.diffusion.models.hunyuan_image3 import request_layout
    from vllm_omni.diffusion.models.hunyuan_image3.hunyuan_image3_tokenizer import TokenizerWrapper

    folder, tokenizer = bare
    task = task_for("topology=dit", folder=folder)
    template = Template(folder, task.preset)
    sent = Inputs(task, template).prompt(Request((0, 0), 0, "A cat ", thought=Thought(*sections)))
    prompts, (reasoning,), system_prompt, *_ = request_layout.extract_hunyuan_prompt_inputs(
        [sent], {}, request_id="0", allow_cond_image=True
    )
    theirs = TokenizerWrapper(tokenizer).apply_chat_template(
        batch_prompt=prompts,
        batch_system_prompt=[system_prompt],
        batch_cot_text=[request_layout.normalize_hunyuan_cot_text(reasoning)],
        bot_task="img_ratio",
        image_base_size=template.buckets.base,
        sequence_template="instruct",
    )
    ours = template.conversation("A cat ") + template.reasoning(*sections) + template.ratio_ending()
    assert theirs["output"].tokens[0].tolist() == list(ours.ids)
