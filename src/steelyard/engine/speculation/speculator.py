"""The draft stage of a step: runs a drafter as far as the policy finds it worthwhile, and teaches the policy."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from steelyard.backends.backend import Executor
from steelyard.backends.step import Span
from steelyard.engine.request_state import RequestState
from steelyard.engine.speculation.assistant import AssistantDrafter
from steelyard.engine.speculation.dflash import DFlashDrafter
from steelyard.engine.speculation.drafter import Drafter, Proposal
from steelyard.engine.speculation.gaps import Gaps
from steelyard.engine.speculation.next_token import NextTokenDrafter
from steelyard.engine.speculation.ngram import Ngram
from steelyard.engine.speculation.policy import Average, DraftPolicy, ModelledCosts
from steelyard.engine.speculation.small_model import RecurrentModelDrafter, SmallModelDrafter
from steelyard.engine.speculation.tally import DraftTally
from steelyard.models.drafts.assistant import Assistant
from steelyard.models.drafts.dflash import DFlash
from steelyard.models.drafts.next_token import NextTokenDraft
from steelyard.planner.draft import Draft
from steelyard.scheduler.batch import Batch, Schedule
from steelyard.scheduler.kv_cache import KVCache
from steelyard.scheduler.request import Request
from steelyard.scheduler.stamps import Stamps


@dataclass
class _History:
    """How well one request's drafts have done.

    A request whose drafts do not pay rests for some tokens. After a rest, one pass is made whatever it promises: that
    is how a draft recovers.
    """

    acceptance: Average = field(default_factory=lambda: Average(0.8, 12))
    rest: int = 0
    untimed_policy: DraftPolicy = field(default_factory=DraftPolicy)  # which learns from this request alone


@dataclass
class _Round:
    """The drafting for one step."""

    policy: DraftPolicy
    replies: int = 1
    proposals: list[Proposal] = field(default_factory=list)
    batch: Batch | None = None  # that verifies it, once that is made
    passes: int = 0
    seconds: float = 0.0


class Speculator:
    """Chooses each step's draft tokens: `propose` before the step, and `observe` after its commit."""

    verifies_all = False  # draft and verify whatever the clock says

    def __init__(self, draft: Draft, executor: Executor, stamps: Stamps, cache: KVCache) -> None:
        self.drafter: Drafter = Ngram()
        if isinstance(draft.description, DFlash):
            self.drafter = DFlashDrafter(executor, stamps.take, Gaps(cache), draft.description.mask_token)
        elif isinstance(draft.description, Assistant):
            self.drafter = AssistantDrafter(executor, stamps.take, cache)
        elif isinstance(draft.description, NextTokenDraft):
            self.drafter = NextTokenDrafter(executor, stamps.take, Gaps(cache))
        elif draft.model and draft.model.trace.states:
            self.drafter = RecurrentModelDrafter(executor, stamps.take, Gaps(cache))
        elif draft.model:
            self.drafter = SmallModelDrafter(executor, stamps.take)
        self.needs_every_token = isinstance(self.drafter, RecurrentModelDrafter)  # on the host, outside a crowd
        self.totals = DraftTally()
        self._policy = DraftPolicy()
        # While a reply rests, its steps can be launched ahead. An n-gram lookup has no other reason to rest.
        self._longest_rest = 32 if draft.model else 4 if executor.overlaps else 0
        self._histories = WeakKeyDictionary[Request, _History]()
        self._round = _Round(self._policy)
        # On a GPU a step's rows can tip a near tie, and a prediction layer must not make a lone reply vary with timing.
        is_modelled = isinstance(self.drafter, NextTokenDrafter)
        self._modelled = ModelledCosts.of(executor.program, on_gpu=executor.holds_tokens) if is_modelled else None

    def _history(self, request: Request) -> _History:
        if request not in self._histories:
            self._histories[request] = _History()
        return self._histories[request]

    # Before a step

    def propose(self, schedule: Schedule, states: Sequence[RequestState]) -> dict[Request, list[int]]:
        """The draft tokens to verify, for the requests that have room for some. `states` are theirs, in order."""
        started = time.perf_counter()
        is_untimed = self._modelled and len(schedule.decodes) == 1
        policy = self._history(states[0].request).untimed_policy if is_untimed else self._policy
        self._round = _Round(policy, replies=len(schedule.decodes))
        if policy.wants_plain_step(self._round.replies) and not self.verifies_all:
            return {}
        proposals = [Proposal(*room, state.sampler) for room, state in zip(schedule.draft_rooms, states, strict=True)]
        self.drafter.draft(proposals, self._worth_a_pass)
        self._round.seconds = time.perf_counter() - started
        self._round.proposals = proposals

        self._choose_likeliest(proposals, schedule.max_draft_tokens)
        chosen = {}
        for proposal in proposals:
            self._set_rest(proposal)
            chosen[proposal.request] = [each.token for each in proposal.draft_tokens[: proposal.num_to_verify]]
        return chosen

    def _worth_a_pass(self, proposals: Sequence[Proposal], num_tokens: int) -> list[Proposal]:
        worthwhile = []
        for proposal in proposals:
            chance_so_far = math.prod(self._round.policy.chance(each.kind) for each in proposal.draft_tokens)
            has_rested = not proposal.draft_tokens and self._history(proposal.request).rest
            if self.verifies_all or has_rested or self._pass_pays(proposal, chance_so_far, num_tokens, len(proposals)):
                worthwhile.append(proposal)
        if worthwhile:
            self._round.passes += 1
        return worthwhile

    def _pass_pays(self, proposal: Proposal, chance_so_far: float, num_tokens: int, sharing: int) -> bool:
        acceptance = self._history(proposal.request).acceptance.value
        chances = (chance_so_far * acceptance**count for count in range(1, num_tokens + 1))
        return self._round.policy.worth_a_pass(chances, self._round.replies, sharing)

    def _choose_likeliest(self, proposals: Sequence[Proposal], max_tokens: int) -> None:
        """Set each `num_to_verify`. No token is likelier than the one before it, so the likeliest form prefixes."""
        candidates = []
        for proposal in proposals:
            chance = 1.0
            for draft_token in proposal.draft_tokens:
                chance *= self._round.policy.chance(draft_token.kind)
                if self.verifies_all or self._round.policy.worth_verifying(chance, self._round.replies):
                    candidates.append((chance, proposal))
        candidates.sort(key=lambda candidate: -candidate[0])
        for _, proposal in candidates[:max_tokens]:
            proposal.num_to_verify += 1

    def _set_rest(self, proposal: Proposal) -> None:
        """Have a request whose draft did not pay go without one for a while, twice as long each time."""
        pays = proposal.num_to_verify > 0
        if pays and self._round.passes:
            pays = self._pass_pays(proposal, 1, len(proposal.draft_tokens), len(self._round.proposals))
        history = self._history(proposal.request)
        history.rest = 0 if pays or self.verifies_all else min(max(1, 2 * history.rest), self._longest_rest)
        proposal.request.drafts_from = len(proposal.request.tokens) + 1 + history.rest

    def mark_held(self, batch: Batch) -> None:
        """Have a batch's spans carry those of their draft tokens that are still on the device."""
        self._round.batch = self._round.batch or batch
        for proposal, span in self._verifying(batch):
            span.held_tokens = [each.held for each in proposal.draft_tokens[: span.num_draft_tokens] if each.held]

    def _verifying(self, batch: Batch) -> Iterator[tuple[Proposal, Span]]:
        for proposal in self._round.proposals:
            entry = batch.entries.get(proposal.request)
            if entry and entry.span.num_draft_tokens:
                yield proposal, entry.span

    # After a step

    def read_held(self, batch: Batch) -> None:
        """Put in a launched batch's spans the draft tokens that the device has been holding."""
        if not self._round.proposals or self._round.batch is not batch:
            return
        self.drafter.read_held()
        for proposal, span in self._verifying(batch):
            if span.held_tokens:
                span.tokens = [span.tokens[0], *(each.token for each in proposal.draft_tokens[: span.num_draft_tokens])]

    def count(self, state: RequestState, proposed: int, accepted: int) -> None:
        """Add a verified request's draft tokens to its tally, before the commit lets its caller read that."""
        for tally in (state.draft_tally, self.totals):
            tally.proposed += proposed
            tally.accepted += accepted

    def observe(self, batch: Batch, states: Sequence[RequestState], seconds: float | None) -> None:
        """Learn from a committed step. `seconds` is its whole time, drafting included, where that could be measured."""
        drafting = self._round
        self._round = _Round(self._policy)
        for proposal in drafting.proposals:
            if proposal.request in batch.entries:
                self._judge(proposal, batch.entries[proposal.request].draft_start, drafting.policy)
        has_prefill = any(entry.span.start < request.prompt_length for request, entry in batch.entries.items())
        if not states or has_prefill:
            return

        replies = len(states)
        gains = [max(0, len(request.tokens) - entry.draft_start) for request, entry in batch.entries.items()]
        extra_rows = batch.num_rows - replies
        if self._modelled and drafting.policy is not self._policy:
            step_cost = 1 + extra_rows * self._modelled.extra_row
            drafting_cost = drafting.passes * self._modelled.draft_pass
            drafting.policy.saw_step(replies, extra_rows, sum(gains), step_cost, drafting.passes, drafting_cost)
        if seconds is None:
            return
        self._policy.saw_step(
            replies, extra_rows, sum(gains), seconds - drafting.seconds, drafting.passes, drafting.seconds
        )
        plain_seconds = self._policy.plain_seconds(replies)
        if plain_seconds:
            for state, tokens in zip(states, gains, strict=True):
                for tally in (state.draft_tally, self.totals):
                    tally.seconds += seconds
                    tally.plain_seconds += tokens * plain_seconds

    def _judge(self, proposal: Proposal, draft_start: int, policy: DraftPolicy) -> None:
        """Compare draft tokens with the tokens that came, which also judges the first that was not verified."""
        history = self._history(proposal.request)
        weight = 1 + history.rest / 10  # a rare sample stands for more, or recovering would take too long
        for draft_token, token in zip(proposal.draft_tokens, proposal.request.tokens[draft_start:], strict=False):
            right = draft_token.token == token
            policy.saw_draft_token(draft_token.kind, right, weight)
            history.acceptance.add(right, weight)
