"""Steps overlap although sampling needs the last token: the layers run ahead, and the head waits for the host."""

import random

import pytest

from steelyard.engine.core import EngineCore
from steelyard.engine.sampling import GenerationConfig
from steelyard.spec.state import Limits
from support import integers
from support.lagging import Lagging

PROMPTS = [[3] * 33, [4] * 31, [5] * 7]
TOKENS = 40


class Matcher:
    """A grammar whose mask spells the tokens that it has been fed, and comes after some polls."""

    def __init__(self, delays):
        self.delays, self.fed, self.mask, self.polls_left = delays, [], b"", 0

    def feed(self, token):
        self.fed.append(token)
        self.polls_left = self.delays()

    def poll(self):
        self.polls_left -= 1
        if self.polls_left >= 0:
            return None
        self.mask = bytes(self.fed)
        return False


def run(recurrent, delays):
    """One plain reply, one with a penalty and one with a grammar. Returns the carried rows and the pre-emptions."""
    device = Lagging(integers.Device(Limits(128, 3, 64, 8), (integers.WINDOW,), recurrent))
    core = EngineCore(device, 64)
    plain = GenerationConfig(TOKENS)
    generations = [
        core.prepare(PROMPTS[0], plain),
        core.prepare(PROMPTS[1], GenerationConfig(TOKENS, presence_penalty=1)),
        core.prepare(PROMPTS[2], plain, matcher=Matcher(delays)),
    ]
    seen = {"penalized": [], "masks": []}
    launch = device.launch

    def watched(step):
        seen["penalized"] += [set(each.params.penalized) for each in step.outputs if each.params.penalized]
        seen["masks"] += [list(each.params.mask) for each in step.outputs if each.params.mask]
        return launch(step)

    device.launch = watched
    with core.running(*generations):
        for generation in generations:
            core.wait(generation)
    replies = [generation.token_ids for generation in generations]
    assert replies == [integers.expected(prompt, TOKENS)[len(prompt) :] for prompt in PROMPTS]
    assert seen["penalized"] == [set(replies[1][:count]) for count in range(1, TOKENS)]
    assert seen["masks"] == [replies[2][:count] for count in range(1, TOKENS)]
    assert not any(pool.holders for pool in core._loop.scheduler.cache.pools)
    return device.carried, core.stats().preemptions


@pytest.mark.parametrize("recurrent", [False, True])
def test_penalties_and_masks_know_every_token_while_every_step_is_launched_ahead(recurrent):
    assert run(recurrent, lambda: 0) == (3 * (TOKENS - 1), 0)


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_late_mask_costs_its_row_and_recurrent_state_only_once(recurrent):
    rng = random.Random(0)
    _, preemptions = run(recurrent, lambda: rng.choice([0, 0, 1, 5]))
    assert preemptions == recurrent
