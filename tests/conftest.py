import pytest
from hypothesis import settings

import tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny():
    return tiny_model.folder()


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    from shrunk_models import small_bert

    return small_bert(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def small_chat(tmp_path_factory):
    from chat_models import small_decoder

    return small_decoder(tmp_path_factory.mktemp("small-chat"))


@pytest.fixture(scope="session")
def model_for(small, small_chat):
    return lambda task: small_chat if task == "text-generation" else small
