from tests.running.conftest import job

__all__ = ["job"]
