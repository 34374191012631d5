"""The fast path: rows join and leave the batch at every step, and a shared prefix is read once."""

from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter, eq

import torch

from pipelines.engines.chat.calls import Call, Completion
from pipelines.engines.chat.checkpoint import Checkpoint, room_for_reply
from pipelines.engines.devices import free_memory
from pipelines.engines.halving import BatchLimit, MemoryWatch
from pipelines.engines.kv_store import Copy, Step
from pipelines.engines.transformers import pictures
from pipelines.engines.transformers.packing import PackedModel
from pipelines.engines.transformers.rows import NOT_FINITE, TOO_BIG, Row, TokenSampler
from prompt_utils.errors import RowError

_MEMORY_SHARE = 0.7  # Of free memory, for keys and values. The rest is for activations and logits.
_ROW_TOKENS = 1024  # The most prompt tokens that one row reads in one step.
_HEADROOM = 64  # Tokens that a row can write before the store has to grow.
_WORTH_WAITING = 8  # A row waits a step, if that lets it copy this many more tokens from another.


@dataclass(eq=False, slots=True)
class _Seat:
    """A row's place in the store."""

    row: Row
    picture: pictures.Pictured | None = None
    slot: int = -1
    cached: int = 0  # How many of the row's ids the slot holds.
    lag: int = 0  # Token index less position, which differ after an image under M-RoPE.

    @property
    def content(self) -> tuple[bytes, list[int]]:
        return self.picture.digest if self.picture else b"", self.row.ids

    @property
    def unread(self) -> int:
        return len(self.row.ids) - self.cached


class ContinuousDecoder:
    def __init__(self, model: PackedModel, checkpoint: Checkpoint, sampler: TokenSampler, batch: int) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._sampler = sampler
        self._batch = BatchLimit(batch)
        self._step_tokens = 1024 if model.model.device.type == "cpu" else 8192
        self._store = model.new_store()
        self._store_tokens = min(
            int(free_memory(device) * _MEMORY_SHARE / size)
            for device, size in self._store.bytes_per_token().items()
        )
        if model.reads_images:
            self._expand = pictures.Expander(checkpoint.chat, checkpoint.config.image_token_id)
        self._waiting: deque[Call | _Seat] = deque()
        self._seated: list[_Seat] = []  # By slot. A finished row stays for a step, for others to copy from.
        self._failed: list[Completion] = []

    @property
    def room(self) -> int:
        return self._batch.size - len(self._waiting) - len(self._running())

    def accepts(self, call: Call) -> bool:
        if not call.images:
            return call.embeds is None
        # A prompt's last token is read with the batch, so it must be text.
        return self._model.reads_images and not call.text.endswith(self._checkpoint.chat.image_token)

    def add(self, call: Call) -> None:
        self._waiting.append(call)

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        copies = self._seat_rows()
        with MemoryWatch() as memory:
            self._arrange_store(copies)
            self._advance()
        if memory.ran_out:
            self._halve()
        done = [*self._failed, *(seat.row.completion for seat in self._seated if seat.row.completion)]
        self._failed = []
        if any(completion.error == NOT_FINITE for completion in done):
            self._start_over()  # NaN keys would spoil the next row in that slot.
        return done

    def _running(self) -> list[_Seat]:
        return [seat for seat in self._seated if seat.row.completion is None]

    def _seat_rows(self) -> list[Copy]:
        """Close the gaps that finished rows left, and seat new rows behind the others."""
        running = self._running()
        while len(running) > 1 and not self._fits(running, 0):
            self._requeue(running.pop())
        newcomers, copied = self._admit(running)
        kept = {seat.slot: seat for seat in running}
        movers = (seat for seat in running if seat.slot >= len(running))
        seats = [kept.get(slot) or next(movers) for slot in range(len(running))]
        self._seated = seats = seats + sorted(newcomers, key=attrgetter("unread"))
        copies = [
            Copy(copied.get(seat, seat.slot), slot, seat.cached)
            for slot, seat in enumerate(seats)
            if seat.cached
        ]
        for slot, seat in enumerate(seats):
            seat.slot = slot
        return copies

    def _arrange_store(self, copies: list[Copy]) -> None:
        seats = self._seated
        longest = max((len(seat.row.ids) for seat in seats), default=0)
        if len(seats) <= self._store.slots and longest <= self._store.length:
            self._store.copy([copy for copy in copies if copy.source != copy.target])
            return
        length = min(
            longest + max(_HEADROOM, longest // 2),
            max(seat.row.start + seat.row.budget for seat in seats) + 16,
        )
        slots = max(
            len(seats), min(self._batch.size, len(seats) + len(self._waiting), self._store_tokens // length)
        )
        self._store.resize(slots, max(longest, min(length, self._store_tokens // slots)), copies)

    def _admit(self, running: list[_Seat]) -> tuple[list[_Seat], dict[_Seat, int]]:
        """The rows that start in this step, and the slot from which each copies its prefix."""
        newcomers: list[_Seat] = []
        copied: dict[_Seat, int] = {}
        if not self._waiting or len(running) >= self._batch.size:
            return newcomers, copied
        deferred: list[_Seat] = []
        stored = sorted((seat for seat in self._seated if seat.cached), key=_content)
        coming = [seat for seat in stored if seat.unread > 1 and seat.row.completion is None]
        tokens = sum(min(seat.unread, _ROW_TOKENS) for seat in coming)
        while (
            self._waiting
            and tokens < self._step_tokens
            and len(running) + len(newcomers) + len(deferred) < self._batch.size
        ):
            if (seat := self._next_waiting()) is None:
                continue
            if (running or newcomers) and not self._fits([*running, *newcomers, *deferred, seat], _HEADROOM):
                self._waiting.appendleft(seat)
                break
            shared, donor = _longest_prefix(seat, stored, only_cached=True)
            if _longest_prefix(seat, coming, only_cached=False)[0] >= shared + _WORTH_WAITING:
                deferred.append(seat)
                continue
            if donor:
                seat.cached, seat.lag, copied[seat] = shared, donor.lag, donor.slot
            newcomers.append(seat)
            insort(coming, seat, key=_content)
            tokens += min(seat.unread, _ROW_TOKENS)
        self._waiting.extendleft(reversed(deferred))
        return newcomers, copied

    def _next_waiting(self) -> _Seat | None:
        """None for a bad row. Images are processed only now, because their tensors are large."""
        call = self._waiting.popleft()
        if isinstance(call, _Seat):
            return call
        try:
            picture = self._expand(call) if call.images else None
            ids = picture.ids if picture else call.ids
            budget = room_for_reply(len(ids), self._checkpoint.context, call.max_tokens)
            return _Seat(self._sampler.start(call, ids, budget), picture)
        except RowError as error:
            self._failed.append(Completion(call, error=str(error)))
            return None

    def _fits(self, seats: list[_Seat], headroom: int) -> bool:
        return len(seats) * (max(len(seat.row.ids) for seat in seats) + headroom) <= self._store_tokens

    def _advance(self) -> None:
        seats = self._seated
        if not seats:
            return
        for seat in seats:
            if seat.picture:
                self._read_images(seat, seat.picture)
        counts = [min(seat.unread, _ROW_TOKENS) for seat in seats]
        step = Step(self._store, [seat.cached for seat in seats], counts)
        ids: list[int] = []
        positions: list[int] = []
        for seat, count in zip(seats, counts, strict=True):
            ids += seat.row.ids[seat.cached : seat.cached + count]
            positions += range(seat.cached - seat.lag, seat.cached - seat.lag + count)
            seat.cached += count
        ready = [seat for seat in seats if not seat.unread]
        logits = self._model.forward(step, ids, positions, [step.ends[seat.slot] - 1 for seat in ready])
        if ready:
            self._sampler.advance([seat.row for seat in ready], logits, self._checkpoint.decode)

    def _read_images(self, seat: _Seat, picture: pictures.Pictured) -> None:
        if not seat.cached:
            inputs = picture.inputs or pictures.process(self._checkpoint.chat, [seat.row.call])
            seat.lag = self._model.read_images(
                pictures.move(inputs, self._model.model), self._store, seat.slot
            )
            seat.cached = seat.row.start - 1  # The last token is read again, with the batch.
        picture.inputs = None

    def _halve(self) -> None:
        running = self._running()
        if len(running) == self._store.slots == 1:
            self._failed.append(Completion(running[0].row.call, error=TOO_BIG))
            self._seated = []
            self._batch.restore()
        else:
            self._batch.halve(self._store.slots)
        self._start_over()

    def _start_over(self) -> None:
        for seat in reversed(self._running()):
            self._requeue(seat)
        self._seated = []
        self._store = self._model.new_store()

    def _requeue(self, seat: _Seat) -> None:
        """The row keeps its tokens and its random stream, and reads them again when there is room."""
        seat.cached = 0
        self._waiting.appendleft(seat)


_content = attrgetter("content")


def _longest_prefix(seat: _Seat, others: list[_Seat], only_cached: bool) -> tuple[int, _Seat | None]:
    """How many tokens `seat` could copy, and from whom. In sorted order, the best match is a neighbour."""
    digest, ids = seat.content
    at = bisect_left(others, (digest, ids), key=_content)
    best: tuple[int, _Seat | None] = (0, None)
    for other in others[max(at - 1, 0) : at + 1]:
        if other.content[0] == digest:
            theirs = other.row.ids[: other.cached if only_cached else None]
            shared = sum(takewhile(bool, map(eq, ids[:-1], theirs)))
            # Images are read whole, so a copy must cover all of them.
            if shared > best[0] and shared >= (seat.picture.images_end if seat.picture else 0):
                best = shared, other
    return best
