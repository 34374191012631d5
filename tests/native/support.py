"""Small rows for tests that are about the engine and not about its arithmetic."""

from pipelines.contract import Request

SMALL = {"size": "128x384", "steps": 1}


def by_key(results):
    return sorted(results, key=lambda result: result.key)


def foxes(number):
    return [Request((row, 0), seed=row, prompt="A fox" + ", and a hare" * (row % 4)) for row in range(number)]
