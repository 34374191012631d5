"""An engine with a clock of its own, whose pictures are the worse the less time they take."""

from PIL import Image

from jobs.workers import in_flight
from pipelines.contract import Result
from prompt_utils.errors import SettingsError
from tests.quick_engine import QuickEngine, note

OWN_STEPS, THINKING_SECONDS = 40, 2
# For each value of `dit.cache`: its share of the time, and the grey levels that it is off by.
CACHES = {None: (1, 0), "mild": (0.5, 1), "bold": (0.1, 60), "brittle": (0.1, 0)}


class Engine(QuickEngine):
    now = 0.0

    def __init__(self, task):
        super().__init__(task)
        in_flight.perf_counter = lambda: Engine.now
        Engine.now += 10_000
        self.warm_for = set()

    def stream(self, requests, task):
        if task.dit and task.dit.cache == "refused":
            raise SettingsError("dit.cache: this model has no blocks to cache.")
        return super().stream(requests, task)

    def answer(self, request, task):
        if task.dit is None:
            Engine.now += THINKING_SECONDS
            return super().answer(request, task)
        if request.prompt == "refuse" or (task.dit.cache == "brittle" and request.key == (0, 0)):
            return Result(request.key, error="refused: it cannot be drawn")
        steps = request.overrides.steps or task.dit.steps or OWN_STEPS
        share, error = CACHES[task.dit.cache]
        size = request.overrides.size or (8, 8)
        Engine.now += steps * share + 1000 * ((size, task.dit.cache) not in self.warm_for)
        self.warm_for.add((size, task.dit.cache))
        note("drew", steps=steps)
        image = Image.new("RGB", size, (100 + error + 120 // steps,) * 3)
        if request.images:
            image.putpixel((0, 0), request.images[0].getpixel((0, 0)))
        return Result(request.key, image=image)


def grey(row):
    print("A scorer may print.")
    return row["image"].getpixel((1, 1))[0]
