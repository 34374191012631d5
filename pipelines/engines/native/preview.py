"""What the model would read and what could speed it up, known without its weights."""

import re
from dataclasses import replace

from pipelines.contract import Request, Thought
from pipelines.engines.folders import checkpoint_folder
from pipelines.engines.native.script import Script
from pipelines.settings import Task
from pipelines.speedups import worth_trying
from prompt_utils.hunyuan import FILES, Template


def _script(task: Task) -> Script:
    return Script(task, Template(checkpoint_folder(task, only=FILES), task.preset, task.system_prompt))


def speedups(task: Task) -> dict[str, list[str]]:
    if task.dit is None:
        return {}
    script = _script(replace(task, ar=None))
    return worth_trying(script.steps(task.dit.steps), script.is_guided(task.dit.guidance))


def preview(task: Task, request: Request) -> str:
    script = _script(task)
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
