"""What vLLM-Omni would be given, shown without it and without weights."""

from pathlib import Path

import yaml

from pipelines.contract import Request
from pipelines.engines.omni import deployment
from pipelines.engines.omni.inputs import Inputs, checkpoint_folder
from pipelines.settings import Task
from prompt_utils.hunyuan import FILES, MissingSystemPrompt, Template
from prompt_utils.presets import find_preset


def preview(task: Task, request: Request) -> str:
    folder = checkpoint_folder(task, only=FILES)
    try:
        template = Template(folder, task.preset, task.system_prompt)
    except MissingSystemPrompt:
        template = Template(folder, task.preset, "[the system prompt that comes with vllm-omni]")
    inputs, vocabulary = Inputs(task, template), template.vocabulary
    prompt, lines = inputs.prompt(request), []
    if task.ar:
        stops = inputs.ar_parameters(request)["stop_token_ids"]
        names = dict.fromkeys(
            "<img_ratio_*>" if id in vocabulary.ratio_ids else vocabulary.decode([id]) for id in stops
        )
        lines += [
            vocabulary.decode(prompt["prompt_token_ids"]),
            f"Stops: {' '.join([*names, *(task.ar.stop or ())])}",
        ]
    else:
        # The image stage always uses the checkpoint's own template.
        own = Template(folder, find_preset(task.preset.modality, "auto"), template.system_prompt)
        conversation = own.conversation(request.prompt, [own.placeholder()] * len(request.images))
        reasoning = prompt["extra"]["ar_generated_text"]
        lines.append(
            vocabulary.decode(conversation.ids) + reasoning + vocabulary.decode(own.ratio_ending().ids)
        )
    if task.deploy_config:
        file = Path(task.deploy_config).read_text()
    else:
        file = yaml.safe_dump(deployment.render(task, template.config["attention_head_dim"]), sort_keys=False)
    return "\n".join([*lines, "", "Deploy file:", file.rstrip()])
