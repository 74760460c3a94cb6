"""Real processes over gloo give one rank's tokens, and each reads its own bytes."""

import pytest

import steelyard
from support import tiny, zoo
from support.command import steelyard as command
from support.inside import executor_of, schedulers_of
from support.oracle import BOUNDS, assert_engine_matches
from support.packed_folder import pack_folder

DENSE, EXPERTS, HYBRID = "llama", "qwen3_moe", "qwen3_5_moe_text"
CASES = [
    *((family, layout) for family in (DENSE, EXPERTS, HYBRID) for layout in ({"tp": 2}, {"tp": 4}, {"tp": 2, "pp": 2})),
    (EXPERTS, {"ep": 2}),
    (EXPERTS, {"dp": 2, "tp": 2, "ep": 2}),
    (HYBRID, {"dp": 2, "pp": 2}),
    (HYBRID, {"ep": 2}),
    ("gemma2", {"tp": 2}),
    ("phi3", {"tp": 2}),  # its QKV, and its gate and up, are each stored as one matrix
]


def assert_as_one_rank(path, device, layout, prompt, reply=8):
    asked = {"device": device, "context": len(prompt) + reply, "batch": 2}
    with steelyard.load(path, **asked) as one, steelyard.load(path, **asked, **layout) as several:
        assert_engine_matches(several, one.logits, BOUNDS[device], prompt, reply)
        assert executor_of(several).bytes_read == [rank.weights for rank in several.plan.ranks]
        assert several.plan.ranks == steelyard.plan(path, **asked, **layout).ranks
        sampled = {"max_tokens": 4, "temperature": 0.7, "seed": 1, "repetition_penalty": 1.3, "logit_bias": {5: 3}}
        prompts = [prompt[:40], prompt[:3]]
        assert several.generate(prompts, **sampled) == one.generate(prompts, **sampled) or device == "cuda"


@pytest.mark.slow
@pytest.mark.usefixtures("lasting_ranks")
@pytest.mark.filterwarnings("ignore:.*share each GPU")
class TestAgainstOneRank:
    @pytest.mark.parametrize(("family", "layout"), CASES, ids=str)
    def test_tiny_models(self, fast_device, saved, family, layout):
        """The vocabulary of 301 is padded, and at TP 4 the two KV heads are co-owned."""
        assert_as_one_rank(saved[family], fast_device, layout, tiny.tokens(90))

    @pytest.mark.parametrize("layout", [{"tp": 3}, {"pp": 2}], ids=str)
    def test_smollm2(self, smollm, layout):
        assert_as_one_rank(smollm, "cpu", layout, tiny.tokens(48, vocabulary=4000), 16)

    def test_replicas_share_out_the_prompts_and_keep_their_prefixes(self, tiny_folder, fast_device):
        asked = {"device": fast_device, "context": 128, "batch": 4}
        prompts = [tiny.tokens(70 + seed, seed) for seed in range(4)]
        sampled = {"max_tokens": 9, "temperature": 0.8, "seed": 3}
        with steelyard.load(tiny_folder, **asked) as one, steelyard.load(tiny_folder, **asked, dp=2) as two:
            assert two.generate(prompts, **sampled) == one.generate(prompts, **sampled)
            assert [each.counts.generated_tokens for each in schedulers_of(two)] == [18, 18]
            assert [two.generate(prompt, max_tokens=1).usage.cached_tokens for prompt in prompts] == [64] * 4
            assert (two.logits(prompts[0]) == one.logits(prompts[0])).all()

    @pytest.mark.parametrize("layout", [{"tp": 2}, {"dp": 2}, {"pp": 2}], ids=str)
    def test_steps_run_ahead_on_a_device_that_overlaps_them(self, lasting_ranks, tiny_folder, layout):
        """A pipeline's first stage has no tokens to carry. The penalty makes a head wait for the step before."""
        asked = {"device": "cpu", "context": 64, "batch": 4}
        prompts = [tiny.tokens(5 + seed, seed) for seed in range(4)]
        workers = lasting_ranks(2)
        workers.collective_rpc("lag_in_next_load")
        with steelyard.load(tiny_folder, **asked) as one, steelyard.load(tiny_folder, **asked, **layout) as two:
            for sampled in ({"max_tokens": 9}, {"max_tokens": 9, "repetition_penalty": 1.3}):
                assert two.generate(prompts, **sampled) == one.generate(prompts, **sampled)
            assert [count > 0 for count in workers.collective_rpc("carried_tokens")] == ["pp" not in layout] * 2

    @pytest.mark.cuda
    @pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}, {"pp": 4}, {"dp": 2, "tp": 2}], ids=str)
    def test_a_ragged_batch_on_a_gpu(self, tmp_path, layout):
        """Replies end one by one, so each graph has idle rows, and a pipeline has micro-batches of every size."""
        model = tiny.build(num_hidden_layers=4)
        prompts = [tiny.tokens(100 - 9 * seed, seed) for seed in range(11)]
        with steelyard.load(tiny.save(model, tmp_path), device="cuda", context=112, batch=12, **layout) as engine:
            for prompt, reply in zip(prompts, engine.generate(prompts, temperature=0), strict=True):
                rows = tiny.logits(model, prompt + reply.token_ids)[len(prompt) - 1 : -1]
                gaps = rows.max(1) - rows[range(len(rows)), reply.token_ids]
                assert len(gaps) > 10 and gaps.max() <= 2 * (2 * BOUNDS["cuda"]) ** 0.5

    def test_a_hybrid_whose_value_heads_the_converter_reordered(self, converted):
        assert_as_one_rank(converted[HYBRID], "cpu", {"tp": 2}, tiny.tokens(90))

    def test_a_prompt_of_several_chunks_through_a_window(self, tmp_path):
        assert_as_one_rank(tiny.save(zoo.build("gemma2", narrow=True), tmp_path), "cpu", {"pp": 2}, tiny.tokens(700))

    def test_groups_in_activation_order_are_on_every_rank(self, saved, tmp_path):
        pack_folder(saved["phi3"], "GPTQ-reordered", tmp_path / "packed", tmp_path / "plain")
        assert_as_one_rank(tmp_path / "packed", "cpu", {"tp": 2}, tiny.tokens(50))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--pp", "--dp"])
def test_the_audit_of_several_ranks_is_clean(saved, layout):
    arguments = "--device", "cpu", "--context", 200, "--batch", 2, layout, 2, "--json"
    report = command("audit", saved[HYBRID], *arguments).json
    assert report["ok"] and len(report["ranks"]) == 2
    assert report["planned_bytes"] == sum(rank["planned_bytes"] for rank in report["ranks"])
