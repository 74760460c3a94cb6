"""Runs the texts of a request to embed or rerank, and hands their results over in order."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.generation import Generation, RequestGroup
from steelyard.engine.retrieval import Encoded
from steelyard.server.errors import while_running
from steelyard.server.quota import TOKEN_BYTES, Ticket
from steelyard.server.record import Record
from steelyard.server.residency import Resident


class PooledJob:
    """A request's texts, all tokenized and paid for, so that any refusal comes before the first of them runs.

    `add` gets each text's number and result, and `answer` then makes the whole reply, given the job.
    """

    def __init__(
        self,
        texts: Iterable[Encoded],
        ticket: Ticket,
        add: Callable[[int, NDArray[np.float32]], None],
        answer: Callable[["PooledJob"], dict[str, Any]],
    ) -> None:
        self.num_tokens = 0
        self.truncated: list[int] = []  # the numbers of the texts that were cut
        self._ticket = ticket
        self._add = add
        self._answer = answer
        self._unstarted: deque[tuple[int, Encoded]] = deque()
        for index, text in enumerate(texts):
            ticket.take_memory(len(text.token_ids) * TOKEN_BYTES)
            self._unstarted.append((index, text))
            self.num_tokens += len(text.token_ids)
            if text.is_cut:
                self.truncated.append(index)

    async def run(self, resident: Resident, record: Record, adapter: int) -> dict[str, Any]:
        """Run every text, no more at once than one step takes, and give the reply."""
        at_once = resident.model.core.limits.sequences
        self._ticket.set_sequences(min(len(self._unstarted), at_once))
        record.prompt_tokens = self.num_tokens
        record.outcome = "failed"  # unless it gets to say otherwise
        try:
            await self._run_all(resident, record, adapter)
        except Exception as error:
            raise while_running(error) from None
        return self._answer(self)

    async def _run_all(self, resident: Resident, record: Record, adapter: int) -> None:
        ticket = self._ticket
        group = RequestGroup(len(self._unstarted), ticket.client, ticket.client.cache_salt(""), adapter)
        running: dict[int, Generation] = {}
        early: dict[int, NDArray[np.float32]] = {}  # results that wait for an earlier text's
        num_added = 0
        with resident.stepper.watching() as watch:
            while self._unstarted or running:
                while self._unstarted and len(running) < ticket.places:
                    index, text = self._unstarted.popleft()
                    running[index] = resident.model.core.prepare_pooled(text.token_ids, text.second_type_from, group)
                    watch.submit(running[index])
                await watch.ready()
                for index in [index for index, generation in running.items() if generation.finished]:
                    generation = running.pop(index)
                    early[index] = generation.pooled
                    watch.release(generation)
                    ticket.give_back_memory(generation.prompt_length * TOKEN_BYTES)
                    record.tokens.prompt += generation.prompt_length
                    record.tokens.cached += generation.num_cached_tokens
                while num_added in early:
                    self._add(num_added, early.pop(num_added))
                    num_added += 1
