"""Which stages a job has, which engines run them, and what feeds what."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace

from pipelines.contract import Engine, EngineKind, Key, Request, Result, Thought
from pipelines.engines import engine_kind, require_installed
from pipelines.settings import StageSettings, Task
from prompt_utils.redaction import redact_urls

TOPOLOGIES = {"ar": ("ar",), "dit": ("dit",), "ar_dit": ("ar", "dit")}


@dataclass(frozen=True)
class Step:
    """One engine and its share of the job."""

    engine: str
    task: Task

    @property
    def kind(self) -> EngineKind:
        return engine_kind(self.engine)

    @property
    def label(self) -> str:
        names = (redact_urls(stage.model or self.engine) for stage in self.task.stages.values())
        return " and ".join(dict.fromkeys(names))

    @property
    def weights(self) -> str:
        """Steps that agree on this can use the same loaded engine."""
        stages, names = self.task.stages, [field.name for field in fields(StageSettings)]
        roles = list(stages)
        if self.kind.shares_weights:
            roles, names = [], [name for name in names if name != "batch_size"]
        loads = {repr([getattr(stage, name) for name in names]) for stage in stages.values()}
        return repr((sorted(loads), roles, self.task.deploy_config, self.task.trust_remote_code))


def steps_of(task: Task) -> list[Step]:
    """One step per stage, unless a single engine runs both."""
    steps = []
    if task.ar:
        steps.append(Step(str(task.ar.engine), replace(task, dit=None)))
    if task.dit:
        steps.append(Step(str(task.dit.engine), replace(task, ar=None)))
    if len(steps) == 2 and steps[0].engine == steps[1].engine and steps[0].kind.joins_stages(task):
        return [Step(steps[0].engine, task)]
    if task.ar and task.dit and {*(task.ar.devices or [0])} & {*(task.dit.devices or [0])}:
        return [Step(step.engine, replace(step.task, shares_devices=True)) for step in steps]
    return steps


class Engines:
    """The loaded engines of one worker. They outlive a sweep point if the next one uses them."""

    def __init__(self) -> None:
        self._loaded: dict[str, Engine] = {}

    def has_loaded(self, steps: Sequence[Step]) -> bool:
        return self._loaded.keys() == {step.weights for step in steps}

    def load(self, steps: Sequence[Step]) -> None:
        if self.close(keep={step.weights for step in steps}):
            gc.collect()
        for step in steps:
            if step.weights not in self._loaded:
                require_installed(step.engine)
                gc.disable()  # Importing a model library makes millions of objects, and no garbage.
                try:
                    self._loaded[step.weights] = step.kind.load(step.task)
                finally:
                    gc.enable()

    def stream(self, steps: Sequence[Step], requests: Iterable[Request]) -> Iterator[Result]:
        if len(steps) == 2:
            return self._think_then_draw(steps[0], steps[1], requests)
        return self._loaded[steps[0].weights].stream(requests, steps[0].task)

    def close(self, keep: Iterable[str] = ()) -> int:
        unwanted = self._loaded.keys() - keep
        for weights in unwanted:
            self._loaded.pop(weights).close()
        return len(unwanted)

    def discard(self) -> None:
        """Close engines that may be dead, whatever they raise."""
        while self._loaded:
            with suppress(Exception):
                self._loaded.popitem()[1].close()
        gc.collect()

    def _think_then_draw(self, thinker: Step, drawer: Step, requests: Iterable[Request]) -> Iterator[Result]:
        thinking: dict[Key, Request] = {}
        drawing: dict[Key, Result] = {}
        failed: list[Result] = []
        exhausted = False

        def to_think() -> Iterator[Request]:
            for request in requests:
                thinking[request.key] = request
                yield request

        def to_draw() -> Iterator[Request]:
            nonlocal exhausted
            for thought in thoughts:
                if (request := thinking.pop(thought.key, None)) is None:
                    continue  # The first answer is kept.
                if thought.error is None:
                    drawing[thought.key] = thought
                    yield after_thinking(request, thought)
                else:
                    failed.append(thought)
                    if len(failed) >= drawer.task.window:
                        return  # Nothing is being drawn, and the job must hear of it if all rows fail.
            exhausted = True

        def failures() -> Iterator[Result]:
            while failed:
                yield failed.pop(0)

        thoughts = iter(self.stream([thinker], to_think()))
        while not exhausted:
            for drawn in self.stream([drawer], to_draw()):
                if thought := drawing.pop(drawn.key, None):
                    yield with_thought(drawn, thought)
                yield from failures()
            yield from failures()
            if drawing:
                return  # The engine has dropped requests, which the job will notice.


def after_thinking(request: Request, thought: Result) -> Request:
    """The image stage's request. Rich inputs were the AR stage's."""
    return replace(request, thought=Thought(thought.think, thought.recaption, thought.size), rich_inputs={})


def with_thought(drawn: Result, thought: Result) -> Result:
    """The AR stage's text with the image stage's picture."""
    warnings = list(dict.fromkeys([*thought.warnings, *drawn.warnings]))
    return replace(thought, image=drawn.image, error=drawn.error, warnings=warnings)
