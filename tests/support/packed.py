"""Random matrices in the packed formats. They are packed from their values, where the product unpacks."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np

from steelyard.backends.reference.decode import ELEMENT_DTYPES
from steelyard.spec.formats import DTYPES, E8M0, FP8, PartRole, packings

# Each kind's quantization_config, and the type of its scales.
KINDS = {
    "FP8": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "F32"),
    "FP8-small-blocks": ({"quant_method": "fp8", "weight_block_size": [8, 32]}, "BF16"),
    "FP8-per-tensor": ({"quant_method": "fp8"}, "F32"),
    "AWQ": ({"quant_method": "awq", "bits": 4, "group_size": 64}, "F16"),
    "GPTQ": ({"quant_method": "gptq", "bits": 4, "group_size": 32}, "F16"),
    "GPTQ-v2-per-row": ({"quant_method": "gptq", "bits": 4, "group_size": -1, "checkpoint_format": "gptq_v2"}, "BF16"),
    "GPTQ-reordered": ({"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}, "F16"),
}


def _compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ["lm_head"]}


def _mlx(bits, group):
    return {"quant_method": "mlx", "bits": bits, "group_size": group}


_FP4 = {"num_bits": 4, "type": "float"}
_GPTQ8 = {"quant_method": "gptq", "bits": 8, "group_size": 64}
# Those that the wider sweeps leave out.
RARER_KINDS = {
    "MXFP4-packed": (_compressed("mxfp4-pack-quantized", **_FP4, group_size=32), "U8"),
    "NVFP4-packed": (_compressed("nvfp4-pack-quantized", **_FP4, group_size=16), FP8.name),
    "NVFP4-modelopt": ({"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}, FP8.name),
    "INT4": (_compressed("pack-quantized", num_bits=4, group_size=64), "BF16"),
    "INT4-zeros": (_compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False), "F16"),
    "INT8": (_compressed("int-quantized", num_bits=8, strategy="channel"), "F32"),
    "INT8-per-tensor": (_compressed("int-quantized", num_bits=8, strategy="tensor"), "BF16"),
    "INT8-words": (_compressed("pack-quantized", num_bits=8, group_size=32), "F32"),
    "FP8-MX": (_compressed("mxfp8-quantized", num_bits=8, type="float", group_size=32), "U8"),
    "FP8-exponents": ({"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}, E8M0.name),
    "GPTQ-8": (_GPTQ8, "F16"),
    "GPTQ-8-reordered": (_GPTQ8 | {"desc_act": True}, "F16"),
    "MLX2": (_mlx(2, 32), "F32"),
    "MLX3": (_mlx(3, 64), "BF16"),
    "MLX4": (_mlx(4, 64), "BF16"),
    "MLX5": (_mlx(5, 32), "F16"),
    "MLX6": (_mlx(6, 64), "F16"),
    "MLX8": (_mlx(8, 32), "BF16"),
}
ALL_KINDS = KINDS | RARER_KINDS


def _scheme(settings):
    """The layout of a compressed-tensors or ModelOpt config, and its settings for weights."""
    if settings["quant_method"] == "modelopt":
        return "nvfp4", _FP4 | {"group_size": 16}
    return settings["format"].partition("-")[0], settings["config_groups"]["group_0"]["weights"]


def _packing_by_rows(settings, scales):
    layout, weights = _scheme(settings)
    group = weights.get("group_size")
    if layout == "mxfp4":
        return packings.mxfp4()
    if layout == "nvfp4":
        packing = packings.nvfp4(activations=None, reciprocal=settings["quant_method"] != "modelopt")
        return replace(packing, parts=packing.parts[:-1])  # without a scale for inputs
    if layout == "pack":
        return packings.packed_integers(weights["num_bits"], group, "symmetric" in weights, scales=scales)
    block = None if weights.get("strategy") == "tensor" else 1, group
    return packings.eight_bit(FP8 if layout == "mxfp8" else packings.I8, block, None, scales=scales)


def declaring(settings):
    """The part of a config that declares these settings."""
    return {"quantization" if settings["quant_method"] == "mlx" else "quantization_config": settings}


def packing_of(kind):
    settings, scales = ALL_KINDS[kind]
    if settings["quant_method"] in ("compressed-tensors", "modelopt"):
        return _packing_by_rows(settings, DTYPES[scales])
    group = max(settings.get("group_size", 0), 0) or None
    if settings["quant_method"] == "mlx":
        return packings.mlx_affine(settings["bits"], group, DTYPES[scales])
    if settings["quant_method"] == "fp8":
        return packings.eight_bit(FP8, settings.get("weight_block_size", (None, None)), "fp8", scales=DTYPES[scales])
    if settings["quant_method"] == "awq":
        return packings.awq(4, group)
    packing = packings.gptq(settings["bits"], group, "desc_act" in settings, int("checkpoint_format" not in settings))
    codes, zeros, scale_part, groups = packing.parts
    return replace(packing, parts=(codes, zeros, replace(scale_part, formats=(DTYPES[scales],)), groups))


def _words(codes, order):
    """Packs each run of codes along the last axis into a word, whose field i is number order[i] of the run."""
    runs = codes.reshape(len(codes), -1, len(order))[..., order].astype(np.uint32)
    return np.bitwise_or.reduce(runs << np.arange(0, 32, 32 // len(order), dtype=np.uint32), -1).view(np.int32)


def random_packed(rng, shape, kind, size=1.0):
    """The tensors by suffix, in their usual order, and the values. Neighbouring scales differ up to sixfold."""
    settings, scale_type = ALL_KINDS[kind]

    def random_scales(shape, typical_code):
        return (rng.uniform(0.25, 1.5, shape) * size / typical_code).astype(ELEMENT_DTYPES[scale_type])

    draws = {"fp8": _random_fp8, "awq": _random_banded, "gptq": _random_banded, "mlx": _random_mlx}
    tensors, values = draws.get(settings["quant_method"], _random_by_rows)(rng, shape, settings, random_scales)
    if scale_type == "U8":
        tensors["weight_scale"] = tensors["weight_scale"].view(np.uint8)
    return tensors, values


def _random_fp8(rng, shape, settings, random_scales):
    rows, width = shape
    block_rows, block_width = settings.get("weight_block_size", shape)
    magnitudes = np.where(rng.random(shape) < 0.02, 0.01, 90)  # the small ones are denormal
    codes = (rng.standard_normal(shape) * magnitudes).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    scales = random_scales((math.ceil(rows / block_rows), math.ceil(width / block_width)), 90)
    scale_of_each = scales.astype(np.float32).repeat(block_rows, 0).repeat(block_width, 1)[:rows, :width]
    values = codes.astype(np.float32) * scale_of_each
    if "weight_block_size" not in settings:
        scales = scales[0]
    return {"weight": codes, "weight_scale_inv": scales}, values


def _random_banded(rng, shape, settings, random_scales):
    rows, width = shape
    group_size = width if settings["group_size"] < 0 else settings["group_size"]
    groups = np.arange(width) // group_size
    if "desc_act" in settings:
        groups = rng.permutation(groups)
    levels = 2 ** settings["bits"]
    codes = rng.integers(0, levels, (width, rows))
    zeros = rng.integers(levels * 3 // 8, levels * 5 // 8, (groups.max() + 1, rows))
    zeros[0, :2] = 0, levels - 1
    scales = random_scales(zeros.shape, 4.6 * levels / 16)
    values = ((codes - zeros[groups]) * scales.astype(np.float32)[groups]).T.astype(np.float32)
    if settings["quant_method"] == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": _words(codes, order), "qzeros": _words(zeros, order), "scales": scales}, values
    if "checkpoint_format" not in settings:  # GPTQ's first version stores each zero point less one
        zeros = (zeros - 1) % levels
    order = list(range(32 // settings["bits"]))
    tensors = {"qweight": _words(codes.T, order).T, "qzeros": _words(zeros, order), "scales": scales}
    return tensors | {"g_idx": groups.astype(np.int32)}, values


def _random_mlx(rng, shape, settings, random_scales):
    bits, group = settings["bits"], settings["group_size"]
    codes = rng.integers(0, 2**bits, shape, np.uint8)
    table = (shape[0], shape[1] // group)
    scales = random_scales(table, rng.choice([-0.29, 0.29], table) * 2**bits)
    biases = (scales.astype(np.float32) * rng.uniform(-0.7, -0.3, table) * (2**bits - 1)).astype(scales.dtype)
    values = codes * scales.astype(np.float32).repeat(group, 1) + biases.astype(np.float32).repeat(group, 1)
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little").reshape(len(codes), -1)
    words = np.packbits(stream, axis=-1, bitorder="little").view(np.uint32)
    return {"weight": words, "scales": scales, "biases": biases}, values


def _random_by_rows(rng, shape, settings, random_scales):
    layout, weights = _scheme(settings)
    rows, width = shape
    group = weights.get("group_size", width)
    table = (rows, width // group)
    if layout == "mxfp8":
        tensors, values = _random_fp8(rng, shape, {"weight_block_size": (1, group)}, random_scales)
        return {"weight": tensors["weight"], "weight_scale": tensors["weight_scale_inv"]}, values
    levels = 2 ** weights["num_bits"]
    codes = rng.integers(0, levels, shape, np.uint8)
    if layout.endswith("fp4"):
        whole = np.float32([rng.uniform(0.001, 0.003) if layout == "nvfp4" else 1])
        scales = random_scales(table, 2.9 * whole)
        numbers = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        pairs = codes[:, 0::2] | codes[:, 1::2] << 4
        tensors = {"weight_packed": pairs, "weight_scale": scales}
        if settings["quant_method"] == "modelopt":
            tensors = {"weight": pairs, "weight_scale": scales, "weight_scale_2": whole}
        elif layout == "nvfp4":
            tensors["weight_global_scale"] = 1 / whole
        return tensors, numbers * (scales.astype(np.float32) * whole).repeat(group, 1)
    scales = random_scales((1, 1) if weights.get("strategy") == "tensor" else table, 0.29 * levels)
    zeros = rng.integers(5, 12, table) if "symmetric" in weights else np.full(table, levels // 2)
    numbers = codes - zeros.repeat(group, 1)
    values = (numbers * scales.astype(np.float32).repeat(group, 1)).astype(np.float32)
    if layout == "int":
        return {"weight": numbers.astype(np.int8), "weight_scale": scales[0] if scales.size == 1 else scales}, values
    order = list(range(32 // weights["num_bits"]))
    tensors = {"weight_packed": _words(codes, order), "weight_scale": scales, "weight_shape": np.int64(shape)}
    if "symmetric" in weights:
        tensors["weight_zero_point"] = _words(np.pad(zeros.T, ((0, 0), (0, -rows % 8))), order).T
    return tensors, values


def stored_part(rig, matrix, role):
    """A view of the bytes of one part of a rig's matrix, which a test may change."""
    rig.data[matrix] = rig.data[matrix].copy()
    at = rig.formats[matrix].byte_ranges(matrix)[role]
    return rig.data[matrix][at.start : at.stop]


def group_index(rig, matrix):
    return stored_part(rig, matrix, PartRole.GROUP_INDEX).view(np.int32)


def rounded_to_fp8(x):
    """Activations as FP8 holds them, with a scale for each 128."""
    groups = x.reshape(len(x), -1, 128)
    peaks = np.abs(groups).max(-1, keepdims=True)
    codes = (groups * (np.float32(448) / peaks)).astype(ml_dtypes.float8_e4m3fn)
    return (codes.astype(np.float32) * peaks / 448).reshape(x.shape)
