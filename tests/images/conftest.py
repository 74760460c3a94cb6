from functools import cache

import pytest


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    from support.seeing import Seeing

    return cache(lambda family: Seeing(family, tmp_path_factory.mktemp(family)))
