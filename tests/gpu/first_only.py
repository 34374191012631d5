"""A pytest plugin for the rehearsal, which need not repeat whole suites: it keeps the first test."""

import pytest


@pytest.hookimpl(trylast=True)  # After -k and -m.
def pytest_collection_modifyitems(items):
    del items[1:]
