"""The prediction layers of models with several residual streams."""

import functools

import pytest

from support import stream_mtp
from support.next_token import assert_drafts_match

pytestmark = pytest.mark.usefixtures("insisting", "biased_drafts")

KINDS = ["DeepSeekV4", "FlashNext", "GlmFlash"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def model(kind):
        made = getattr(stream_mtp, kind)()
        return made, made.save(tmp_path_factory.mktemp(kind) / "model")

    return model


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
def test_its_guesses_are_those_of_a_plain_implementation(models, kind, device, monkeypatch):
    assert_drafts_match(*models(kind), device, monkeypatch)
