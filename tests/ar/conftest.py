import pytest

from tests.ar import tiny


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return tiny.text_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return tiny.vision_model(tmp_path_factory.mktemp("vision"), "idefics3")
