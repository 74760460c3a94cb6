import functools
from types import SimpleNamespace

import pytest
import torch

from steelyard.engine.speculation.next_token import NextTokenDrafter
from steelyard.engine.speculation.speculator import Speculator
from support import dflash, tiny, zoo
from support.next_token import FEW


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """A target of any family, with a noisy copy of it that is often right, and a block draft that seldom is."""

    @functools.cache
    def pair(family):
        folder, layers = tmp_path_factory.mktemp(family), {"num_hidden_layers": 4}
        if kinds := zoo.FAMILIES[family].get("layer_types"):
            layers["layer_types"] = 2 * kinds
        target, noisy = (zoo.build(family, narrow=True, **layers) for _ in range(2))
        generator = torch.Generator().manual_seed(2)
        for parameter in noisy.parameters():
            parameter += 0.05 * parameter.std() * torch.randn(parameter.shape, generator=generator)
        weights = dflash.save(folder / "block", target)
        drafts = {"ngram": "ngram", "model": tiny.save(noisy, folder / "draft"), "block": folder / "block"}
        return SimpleNamespace(path=tiny.save(target, folder / "target"), model=target, drafts=drafts, weights=weights)

    return pair


@pytest.fixture
def insisting(monkeypatch):
    """Every guess is verified, whatever the clock says."""
    monkeypatch.setattr(Speculator, "verifies_all", True)


@pytest.fixture
def biased_drafts(monkeypatch):
    """Drafts take the bias too, so that every number of their tokens comes to be accepted."""
    params_at = NextTokenDrafter._params_at

    def biased(proposal, position):
        params = params_at(proposal, position)
        params.bias = FEW
        return params

    monkeypatch.setattr(NextTokenDrafter, "_params_at", staticmethod(biased))
