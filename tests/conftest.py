import pytest
from hypothesis import settings

import tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny():
    return tiny_model.folder()
