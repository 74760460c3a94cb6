"""Gate 2: what each rank holds, over every family and many layouts."""

import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest
from models import tail_cases

import steelyard
from steelyard.checkpoint.join import join
from steelyard.checkpoint.locate import locate
from steelyard.checkpoint.reformat import reformat
from steelyard.models import families
from steelyard.planner.placement import Placer, owned, share
from steelyard.planner.topology import Topology
from steelyard.spec.formats import Packing
from steelyard.spec.ops import AllReduce
from steelyard.spec.weights import Across, Axis, Sharding, Weight
from support.headers import config_only
from support.tiers import EVERY_CASE

SMALL = {"vocab_size": 1001, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "head_dim": 64}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2}
EXPERTS = SMALL | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
TOPOLOGIES = [
    topology
    for degrees in itertools.product((1, 2, 3, 4, 8), (1, 2, 3), (1, 2, 4, 8), (1, 2))
    if not list((topology := Topology(*degrees)).problems())
]


def model_of(folder, format=None):
    check, model = join(locate(folder))
    assert model, check.reasons
    return reformat(check, model, format)[1] if format else model


def ranks(folder, **asked):
    plan = steelyard.plan(folder, device="h100", context=64, **asked)
    assert plan.ranks, plan.reasons
    return plan.ranks


@pytest.mark.parametrize("seed", range(60))
def test_each_element_of_an_axis_is_owned_as_its_policy_says(seed):
    rng = random.Random(seed)
    split, degree = rng.choice(list(Sharding)), rng.choice([2, 3, 4, 6, 8])
    parts = {Sharding.REFUSE: degree * rng.randint(1, 3), Sharding.CO_OWN: rng.choice([1, degree // 2, 2 * degree])}
    axis = Axis("axis", parts.get(split, rng.randint(1, 30)), rng.randint(1, 4), split)
    topology, owners = Topology(tp=degree), np.zeros(axis.size, int)
    held = [owned(axis, topology, rank)[0] for rank in range(degree)]
    for elements in held:
        owners[list(elements)] += 1
        assert len(elements) <= share(axis, topology).size
        assert elements.start % axis.width == len(elements) % axis.width == 0
    copies = {Sharding.REPLICATE: degree, Sharding.CO_OWN: max(1, degree // axis.parts)}.get(split, 1)
    assert (owners == copies).all()
    padding = degree * share(axis, topology).size - sum(map(len, held))
    assert padding == (-axis.parts % degree * axis.width if split is Sharding.PAD else 0)


def test_a_ranks_query_heads_meet_the_cache_head_that_it_owns():
    heads, kv_heads = Axis("heads", 24, 1, Sharding.REFUSE), Axis("kv", 4, 1, Sharding.CO_OWN)
    for tp in (2, 4, 8, 12, 24):
        for rank in range(tp):
            (queries,), (keys,) = (owned(axis, Topology(tp), rank) for axis in (heads, kv_heads))
            assert {head // 6 for head in queries} == set(keys)


def leaves(axis):
    return [leaf for piece in axis.pieces for leaf in leaves(piece)] or [axis]


def declared_total(axis, topology):
    """The elements of an axis on all the ranks that share it out, from its policy alone; and how many those are."""
    degree = topology.degree(axis.across)
    if axis.split is Sharding.REPLICATE:
        return axis.size, 1
    parts = max(axis.parts, degree) if axis.split is Sharding.CO_OWN else axis.parts + -axis.parts % degree
    return parts * axis.width, degree


FAMILIES = {family.model_type: family for family in families() if not family.is_encoder}


@pytest.mark.parametrize("family", [name for name in FAMILIES if EVERY_CASE or name not in tail_cases.FAMILIES])
def test_ranks_hold_the_whole_plus_declared_replication_and_padding(family, tmp_path):
    lacks_defaults = family in tail_cases.FAMILIES or family == "qwen4_exp_text"
    example = FAMILIES[family].example if lacks_defaults else {}
    sizes = {"vocab_size": 1001, "unpadded_vocab_size": 1001, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
    model = model_of(config_only(tmp_path, family, **example | sizes))
    placer, rng = Placer(model), random.Random(family)
    allowed = [topology for topology in TOPOLOGIES if placer.allows(topology) and topology.pp == 1]
    assert Topology(tp=2) in allowed
    for topology in {Topology(tp=2), *rng.sample(allowed, min(3, len(allowed)))}:
        (stage,) = placer.place(topology)
        held = {weight.name: weight for weight in stage.trace.weights}
        assert held.keys() == {weight.name for weight in model.trace.weights}
        for weight in {weight.axes: weight for weight in model.trace.weights}.values():
            totals = [[declared_total(leaf, topology) for leaf in leaves(axis)] for axis in weight.axes]
            assert held[weight.name].shape == tuple(sum(size // n for size, n in axis) for axis in totals)
            # Every corner of every rank's block is somebody's, so the blocks tile the tensor.
            blocks = [[owned(axis, topology, rank) for axis in weight.axes] for rank in range(topology.ranks)]
            edges = [
                {edge for block in blocks for each in block[index] for edge in (each.start, each.stop) if edge < size}
                | {0}
                for index, size in enumerate(weight.shape)
            ]
            for corner in itertools.product(*edges):
                assert any(all(any(i in r for r in own) for i, own in zip(corner, b, strict=True)) for b in blocks)


@pytest.mark.parametrize("format", ["bf16", "fp8", "int8", "awq", "gptq", "int4", "mxfp4", "nvfp4", "Q4_0"])
@pytest.mark.parametrize("topology", [Topology(2), Topology(2, ep=2), Topology(ep=4), Topology(4, ep=2, dp=2)], ids=str)
def test_scales_and_zero_points_are_placed_with_their_codes(format, topology, tmp_path):
    folder = config_only(
        tmp_path, "qwen3_moe", **EXPERTS | {"head_dim": 128, "num_key_value_heads": 4, "vocab_size": 1000}
    )
    model, expected = model_of(folder, format), 0
    for weight, stored in model.formats.items():
        degrees = [declared_total(axis, topology)[1] for axis in weight.axes]
        if not isinstance(stored, Packing):
            expected += stored.weight_bytes(weight) // math.prod(degrees)
        for part in getattr(stored, "parts", ()):
            followed = math.prod(degrees[:-2]) * math.prod(degrees[e.axis] for e in part.extents if e.axis is not None)
            expected += part.formats[0].nbytes(math.prod(part.shape(weight))) / followed
    assert [rank.weights for rank in ranks(folder, format=format, **vars(topology))] == [expected] * topology.ranks


def test_gptq_in_activation_order_keeps_every_group_on_every_rank(tmp_path):
    def weights(desc_act):
        quantization = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": desc_act}
        return ranks(config_only(tmp_path, "llama", **SMALL, quantization_config=quantization), tp=2)[0].weights

    groups = (512 + 1024) // 128  # of o and down, whose columns are cut
    assert weights(True) - weights(False) == 4 * groups // 2 * (512 * 2 + 512 // 2)


@pytest.mark.parametrize("tied", [False, True])
def test_a_pipeline_deals_out_whole_layers_and_holds_a_tied_table_twice(tied, tmp_path):
    folder = config_only(tmp_path, "llama", **SMALL, tie_word_embeddings=tied)
    (whole,), staged = ranks(folder), ranks(folder, pp=3)
    assert [rank.layers for rank in staged] == [1, 1, 2]
    assert sum(rank.weights for rank in staged) == whole.weights + tied * 1001 * 512 * 2
    assert [4 * rank.kv_cache for rank in staged] == [whole.kv_cache, whole.kv_cache, 2 * whole.kv_cache]
    assert "4 layers" in steelyard.plan(folder, device="h100", pp=5).reasons[0]


@pytest.mark.parametrize(("head_layers", "expected"), [(1, [6, 6]), (2, [7, 5]), (4, [8, 4]), (40, [11, 1])])
def test_a_heavy_head_displaces_layers_of_the_last_stage(head_layers, expected, tmp_path):
    vocabulary = head_layers * (2 * 512 + 2 * 128 + 3 * 1024)  # a layer's matrices have so many rows of 512
    folder = config_only(tmp_path, "llama", **SMALL | {"num_hidden_layers": 12, "vocab_size": vocabulary})
    assert [rank.layers for rank in ranks(folder, pp=2)] == expected


def test_data_parallel_replicas_share_out_the_batch(tmp_path):
    folder = config_only(tmp_path, "llama", **SMALL)
    assert ranks(folder, dp=2, batch=7) == ranks(folder, batch=4) * 2


def test_a_block_reduces_once_however_many_products_add_to_it(tmp_path):
    (stage,) = Placer(model_of(config_only(tmp_path, "qwen3_moe", **EXPERTS))).place(Topology(4, ep=2))
    assert [op.ranks for op in stage.trace.ops if isinstance(op, AllReduce)] == [4] * (1 + 2 * 4)


@pytest.mark.parametrize(
    ("values", "asked", "words"),
    [
        ({"num_attention_heads": 28, "num_key_value_heads": 4}, {"tp": 8}, ["28 heads", "1, 2 and 4"]),
        ({"num_attention_heads": 24, "num_key_value_heads": 6}, {"tp": 4}, ["6 KV heads"]),
        ({"intermediate_size": 29568}, {"tp": 2, "format": "awq"}, ["mlp.down_proj", "231 groups of 128"]),
        ({"intermediate_size": 768}, {"tp": 2, "format": "Q4_K"}, ["3 groups of 256"]),
        ({}, {"ep": 2}, ["has none"]),
        ({}, {"tp": 2, "ep": 3}, ["must divide"]),
        ({"dtype": None}, {}, ["no format", "--format"]),
    ],
)
def test_a_layout_that_cannot_be_placed_has_no_figures(values, asked, words, tmp_path):
    plan = steelyard.plan(config_only(tmp_path, "qwen2", **SMALL | values), device="h100", **asked)
    assert (plan.admitted, plan.ranks, plan.max_context, plan.ceiling.decode_tok_s) == (False, [], None, None)
    assert all(word in plan.refusal for word in words), plan.refusal


def test_where_experts_cannot_be_cut_the_refusal_offers_expert_parallelism(tmp_path):
    folder = config_only(tmp_path, "qwen3_moe", **EXPERTS | {"head_dim": 128})
    assert "--ep 8" in steelyard.plan(folder, device="h100", tp=8, format="fp8").refusal
    assert steelyard.plan(folder, device="h100", tp=8, ep=8, format="fp8").admitted


def test_a_weight_without_a_placement_gives_no_figures(tmp_path):
    model = model_of(config_only(tmp_path, "llama", **SMALL))
    scale = Weight("model.norm.weight", (Axis("mystery", 512, across=Across.TENSOR),))
    decoder = model.decoder.with_lm_head(norm=replace(model.decoder.lm_head.norm, scale=scale))
    placer = Placer(replace(model, decoder=decoder, formats={**model.formats, scale: model.formats[decoder.embedding]}))
    assert placer.place(Topology())
    with pytest.raises(steelyard.Refused, match=r"model\.norm\.weight declares no placement"):
        placer.place(Topology(tp=2))
