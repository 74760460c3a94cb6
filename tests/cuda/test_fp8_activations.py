"""A model whose checkpoint declares FP8 activations, against `transformers`, which keeps them in float32."""

import pytest
import transformers

from support import tiny, zoo
from support.oracle import QUANTIZED_BOUND, assert_matches
from support.packed_folder import pack_folder


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["FP8", "FP8-per-tensor"])
def test_fp8_activations_keep_the_bound_for_quantized_files(kind, tmp_path):
    model = zoo.build("llama", hidden_size=256, intermediate_size=512, head_dim=128)
    pack_folder(tiny.save(model, tmp_path / "source"), kind, tmp_path / "packed", tmp_path / "twin")
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "twin")
    assert_matches(tmp_path / "packed", twin, "cuda", QUANTIZED_BOUND, tiny.tokens(200))
