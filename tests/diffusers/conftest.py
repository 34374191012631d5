import functools

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny checkpoint, by the name of its builder in `tiny`."""
    from tests.diffusers import tiny

    return functools.cache(lambda name: tiny.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def load(checkpoint):
    """Returns an engine on a tiny checkpoint, and a function that makes its tasks."""
    from pipelines.engines.diffusers import KIND
    from tests.diffusers.support import task

    def load(name, modality="text2img", **dit):
        make_task = functools.partial(task, checkpoint(name), modality, **dit)
        KIND.check(make_task())
        return KIND.load(make_task()), make_task

    return load
