"""What vLLM-Omni would be given, shown without it and without weights."""

from pathlib import Path

import yaml

from pipelines.contract import Request, Thought
from pipelines.engines.folders import checkpoint_folder
from pipelines.engines.omni import deployment
from pipelines.engines.omni.inputs import Inputs
from pipelines.settings import Task
from prompt_utils.hunyuan import FILES, MissingSystemPrompt, Template
from prompt_utils.presets import find_preset


def preview(task: Task, request: Request) -> str:
    folder = checkpoint_folder(task, only=FILES)
    try:
        template = Template(folder, task.preset, task.system_prompt)
    except MissingSystemPrompt:
        template = Template(folder, task.preset, "[the system prompt that comes with vllm-omni]")
    inputs = Inputs(task, template)
    prompt = inputs.prompt(request)
    if task.ar:
        text = f"{template.vocabulary.decode(prompt['prompt_token_ids'])}\nStops: {_stops(inputs, request)}"
    else:
        # The image stage always uses the checkpoint's own template, also for vanilla.
        own = Template(folder, find_preset(task.preset.modality, "auto"), template.system_prompt)
        text = _image_prefix(own, request)
    if task.deploy_config:
        file = Path(task.deploy_config).read_text()
    else:
        rendered = deployment.render(task, template.config["attention_head_dim"])
        file = yaml.safe_dump(rendered, sort_keys=False)
    return f"{text}\n\nDeploy file:\n{file.rstrip()}"


def _stops(inputs: Inputs, request: Request) -> str:
    parameters, vocabulary = inputs.ar_parameters(request), inputs.template.vocabulary
    names = (
        "<img_ratio_*>" if id in vocabulary.ratio_ids else vocabulary.decode([id])
        for id in parameters["stop_token_ids"]
    )
    return " ".join([*dict.fromkeys(names), *map(repr, parameters["stop"])])


def _image_prefix(template: Template, request: Request) -> str:
    thought = request.thought or Thought()
    tokens = (
        template.conversation(request.prompt, [template.placeholder()] * len(request.images))
        + template.reasoning(thought.think or None, thought.recaption or None)
        + template.ratio_ending()
    )
    return template.vocabulary.decode(tokens.ids)
