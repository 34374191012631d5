"""What the model would read, shown without its weights."""

import re

from pipelines.contract import Request, Thought
from pipelines.engines.folders import checkpoint_folder
from pipelines.engines.native.script import Script
from pipelines.settings import Task
from prompt_utils.hunyuan import FILES, Template


def preview(task: Task, request: Request) -> str:
    script = Script(task, Template(checkpoint_folder(task, only=FILES), task.preset, task.system_prompt))
    vocabulary = script.template.vocabulary
    tokens = (
        script.to_write(request) if task.ar else script.to_draw(request, request.thought or Thought()).tokens
    )
    text = re.sub("(<img>)+", lambda run: f"<img>*{run[0].count('<')}", vocabulary.decode(tokens.ids))
    if not task.ar:
        return text
    stops = (
        "<img_ratio_*>" if id in vocabulary.ratio_ids else vocabulary.decode([id])
        for id in script.decoding.stop_ids
    )
    return f"{text}\nStops: {' '.join([*dict.fromkeys(stops), *(task.ar.stop or ())])}"
