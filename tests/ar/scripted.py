"""Run a session on a real tokenizer and template, with a script in place of the weights."""

import transformers

from pipelines.contract import Request
from pipelines.engines.chat.calls import Completion
from pipelines.engines.chat.checkpoint import Checkpoint
from pipelines.engines.chat.session import Session
from tests.ar import tiny


def checkpoint(folder, words):
    ends = {"eos_token_id": words.eos_token_id}
    transformers.AutoConfig.for_model("llama", **tiny.TEXT | ends).save_pretrained(folder)
    words.save_pretrained(folder)
    return Checkpoint(tiny.task(str(folder)))


class Script:
    """A decoder that continues a prompt with `write(prompt)`, token by token, and heeds every stop."""

    def __init__(self, checkpoint, write):
        self._checkpoint = checkpoint
        self._write = write
        self._waiting = []
        self.calls = []
        self.tokens = 0

    @property
    def room(self):
        return 1 - len(self._waiting)

    def add(self, call):
        self.calls.append(call)
        self._waiting.append(call)

    def step(self):
        call, words, ids = self._waiting.pop(), self._checkpoint.tokenizer, []
        stopped = False
        script = [
            *words.encode(self._write(call.text), add_special_tokens=False),
            min(self._checkpoint.stop_ids),
        ]
        while not stopped and len(ids) < call.max_tokens:
            ids.append(script[len(ids)])
            stopped = ids[-1] in call.stop_ids or any(stop in words.decode(ids) for stop in call.stop)
        self.tokens += len(ids)
        return [Completion(call, ids, not stopped, len(call.ids))]


def run(checkpoint, write, *preset, rows=1, messages=None, fields=None, **ar):
    """The last row's result, and the decoder."""
    script = Script(checkpoint, write if callable(write) else lambda prompt: write)
    task = tiny.task(checkpoint.name, *preset, **{"max_tokens": 400} | ar)
    requests = [
        Request((row, 0), 0, "a red cat", messages=messages, chat_fields=fields or {}) for row in range(rows)
    ]
    *_, result = Session(checkpoint, task).stream(requests, script)
    assert result.error is None
    return result, script
