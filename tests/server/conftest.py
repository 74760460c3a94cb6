import pytest

from support import chat, tiny
from support.serving import serving


@pytest.fixture(scope="session")
def model():
    return tiny.build()


@pytest.fixture(scope="session")
def chatty(model, tmp_path_factory):
    return chat.add_tokenizer(tiny.save(model, tmp_path_factory.mktemp("chatty")))


@pytest.fixture(scope="session")
def server(chatty):
    with serving(chatty) as served:
        yield served
