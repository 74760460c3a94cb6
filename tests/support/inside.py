"""The ways in which tests reach past the engine's boundary, to watch it or to make it fail."""

from contextlib import contextmanager
from dataclasses import replace

from support.lagging import Lagging


def loop_of(engine):
    return engine.core._loop


def scheduler_of(engine):
    return engine.core._loop.scheduler


def schedulers_of(engine):
    """One for each replica."""
    return [loop.scheduler for loop in engine.core._loops]


def executor_of(engine):
    return engine.core._loops[0].executor


def make_lag(engine):
    """Put a fake asynchronous device between an engine and its back end, and return it."""
    loop = loop_of(engine)
    loop.executor = loop.head.executor = Lagging(loop.executor)
    if loop.speculator:
        loop.speculator.drafter._executor = loop.executor
    return loop.executor


@contextmanager
def saying(core, text_processor, *replies):
    """Each request that follows gets the next of these texts, and then the end-of-text token. The last repeats.

    Yields a list that gains each request's prompt, as text with its special tokens. With no replies, the model
    writes its own.
    """
    prepare, tokenizer, prompts = core.prepare, text_processor.tokenizer, []

    def scripted(prompt_ids, *arguments, choice=0, **keywords):
        generation = prepare(prompt_ids, *arguments, choice=choice, **keywords)
        if choice == 0:
            prompts.append(tokenizer.backend.decode(prompt_ids, skip_special_tokens=False))
        if replies:
            reply = replies[min(len(prompts), len(replies)) - 1]
            _force(generation, [*tokenizer.encode_exactly(reply), min(text_processor.end_ids)])
        return generation

    core.prepare = scripted
    try:
        yield prompts
    finally:
        core.prepare = prepare


def _force(generation, script):
    sampler = generation._state.sampler
    params_at, start = sampler.params_at, generation.prompt_length

    def forced(tokens, position):
        return replace(params_at(tokens, position), forced=script[min(position - start, len(script) - 1)])

    sampler.params_at = forced
