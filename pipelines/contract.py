"""The boundary between a job and an engine."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from PIL.Image import Image

from pipelines.settings import StageSettings, Task
from prompt_utils.conversation import ChatFields

Key = tuple[int, int]  # (row, sample)
Size = tuple[int, int]  # (width, height)

RICH_INPUTS = ("prompt_token_ids", "prompt_embeds", "additional_information", "mm_processor_kwargs")
CONDITIONS = ("mask", "control")  # Pictures that steer a drawing. Each is a field of `Request`.


@dataclass(frozen=True, slots=True)
class Thought:
    """What an AR stage, in this run or an earlier one, wrote for the image stage. No tags."""

    think: str | None = None
    recaption: str | None = None
    size: Size | None = None  # The model's choice. `dit.size` and a row's own size both beat it.


@dataclass(frozen=True, slots=True)
class Overrides:
    """A row's own `dit.*` values, which beat the job's."""

    size: Size | None = None
    steps: int | None = None
    guidance: float | None = None
    negative_prompt: str | None = None


@dataclass(slots=True)
class Request:
    """One sample to generate.

    `messages`, when given, is the whole conversation, and `prompt` repeats its last user turn. Each
    message is `{"role", "content"}`, and content is text or a list of `{"type": "text", "text"}`
    and `{"type": "image"}` parts, which take `images` in order. `prompt_utils.conversation` describes
    `chat_fields`, and the tool turns and begun answers that come with them.
    """

    key: Key
    seed: int
    prompt: str
    images: Sequence[Image] = ()  # Upright RGB, shared between samples: never modify them.
    messages: Sequence[Mapping[str, Any]] | None = None
    thought: Thought | None = None
    overrides: Overrides = Overrides()
    rich_inputs: Mapping[str, Any] = field(default_factory=dict)  # JSON values, keyed by RICH_INPUTS.
    chat_fields: ChatFields = field(default_factory=dict)  # They beat the task's settings.
    mask: Image | None = None  # Greyscale, and white where `images[0]` is to be repainted.
    control: Image | None = None  # What a ControlNet follows, such as edges or depth.


@dataclass(slots=True)
class Result:
    """One sample's outcome. Word `error` and each warning as `cause` or `cause: detail`."""

    key: Key
    think: str | None = None
    recaption: str | None = None
    text: str | None = None
    reply: str | None = None  # The AR stage's raw text, with tags.
    image: Image | None = None
    size: Size | None = None  # The size that an AR stage chose, when there is no image yet.
    finish_reason: str | None = None  # stop, length, tool_calls, or a server's own word
    error: str | None = None
    warnings: Sequence[str] = ()
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    probabilities: Sequence[float] | None = None  # Of `ar.choices`, in order, summing to 1.
    # For each token: its `token`, `id` and `logprob`, and in `top` the same for the likeliest ones.
    token_logprobs: Sequence[Mapping[str, Any]] | None = None
    tool_calls: str | None = None  # A JSON list, in OpenAI's form.
    metrics: Mapping[str, float] | None = None  # A scorer's numbers, by name.


class EngineUnavailable(RuntimeError):
    """An engine cannot go on, through no row's fault. The job stops, and the same command resumes it."""


class Engine(Protocol):
    """A loaded model. A user's own class is built as `Class(task)` and needs no base class."""

    def stream(self, requests: Iterable[Request], task: Task) -> Iterator[Result]:
        """Yield one result per request, in any order, under the request's key.

        Pull a request only when there is room, and only on the calling thread: pulling may claim a
        chunk. A bad row yields a result with `error` set. A dead engine raises. It is called again
        for each sweep point, whose task differs only outside `StageSettings`.
        """

    def close(self) -> None:
        """Free devices and child processes. Safe to call twice."""


@dataclass(frozen=True)
class EngineKind:
    """What a job may know about an engine. Only `load`, `fetch` and `preview` import a model library."""

    stages: tuple[str, ...]
    load: Callable[[Task], Engine]
    # Raises SettingsError for a setting that the engine cannot honour. It uses no network.
    check: Callable[[Task], None] = lambda task: None
    # The same, for a task that holds only what the user typed: a preset's values may be dropped.
    check_typed: Callable[[Task], None] = lambda task: None
    # The request as the model will see it, with its stop tokens. It needs no weights and no `library`.
    preview: Callable[[Task, Request], str] = lambda task, request: request.prompt
    # Whether one instance should run both stages of this task. If not, two are chained.
    joins_stages: Callable[[Task], bool] = lambda task: False
    # Whether an instance loaded for one stage can run the other too, at any batch size.
    shares_weights: bool = False
    # Whether `Task.system_prompt` conditions the image stage.
    draws_with_system_prompt: bool = False
    # The rich inputs that it passes on. A row with any other fails before it gets here.
    rich_inputs: tuple[str, ...] = ()
    # Those of `CONDITIONS` that its image stage honours. A job with any other is refused.
    conditions: tuple[str, ...] = ()
    # The chat fields that it honours, or None for all. A row with any other stops the job.
    chat_fields: tuple[str, ...] | None = ()
    # Keys of `options` that change how results are computed but not the results: not fingerprinted.
    neutral_options: tuple[str, ...] = ()
    # The file whose commit pins a hub model. With None, the engine takes `model` as a plain name.
    hub_marker: str | None = "config.json"
    # Fetches a one-stage task's pinned hub model, and gives its folder. With None, every file is fetched.
    fetch: Callable[[Task], Path] | None = None
    # Asks a server which model it runs for a stage. The answer is pinned as the stage's `revision`.
    served_model: Callable[[str, StageSettings], str] | None = None
    # The distributions whose minor releases may change its results.
    computes_with: tuple[str, ...] = ()
    # Our own wording that it adds to a prompt. A run does not go on unasked with another.
    wording: Callable[[Task], str] = lambda task: ""
    # For a pinned task, the lossy settings that are worth trying on its model: by dotted key, their values
    # as override text, from mildest to boldest.
    speedups: Callable[[Task], Mapping[str, Sequence[str]]] = lambda task: {}
    library: str | None = None  # A module that must be installed, and the extra that installs it.
    extra: str | None = None
