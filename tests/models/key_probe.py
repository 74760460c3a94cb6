"""Finds the config keys that `transformers` reads for a model, and other values to try for each."""

import copy
import functools
import inspect
import re
import zlib
from unittest import mock

import torch
import transformers
from transformers import modeling_rope_utils
from transformers.initialization import no_init_weights

_ARGUMENT = re.compile(r"""kwargs\.(?:pop|get|setdefault)\(\s*"(\w+)"|self\.([a-z]\w*)\b(?!\()""")
_ROPE_KEY = re.compile(r"""rope_parameters(?:_dict)?(?:\[|\.get\()"(\w+)\"""")
_CONFIG_METHODS = ("__post_init__", "convert_rope_params_to_dict")

# For keys whose other values cannot be guessed from the one that they have.
_CHOICES = {
    "hidden_act": ["gelu", "tanh"],
    "hidden_activation": ["silu", "tanh"],
    "layer_types": [["sliding_attention", "full_attention"], ["full_attention", "sliding_attention"]],
    "mlp_only_layers": [[0]],
    "per_layer_config": [{"1": {"skip": ["mlp"]}}],
    "rope_scaling": [{"rope_type": "linear", "factor": 4.0}, {"type": "linear", "factor": 4.0}],
    "rope_parameters": [{"rope_type": "linear", "factor": 4.0}, {"sliding_attention": {"rope_theta": 50.0}}],
    "partial_rotary_factor": [0.75],
    "rms_norm_eps": [0.1],
    "layer_norm_epsilon": [0.1],
    "layer_norm_eps": [0.1],
    "norm_eps": [0.1],
    "activation_function": ["gelu", "tanh"],
    "position_embedding_type": ["rope", "nope"],
    "output_gate_type": ["sigmoid", "tanh"],
    "clip_qkv": [0.5],
    "mlp_hidden_act": ["gelu", "tanh"],
    "mamba_hidden_act": ["gelu", "tanh"],
    "time_step_limit": [[0.7, float("inf")], [0.0, 0.5]],
    "time_step_min": [0.7],
    "use_bidirectional_attention": [True, "all", "vision"],
    "num_kv_shared_layers": [0, 2],
}


def others(key, value):
    """Values unlike `value`. For a key that has none there is one of each type, and `transformers` picks."""
    if key in _CHOICES:
        return _CHOICES[key]
    match value:
        case None:
            return [False, True, 6]
        case bool():
            return [not value]
        case int():
            return [value // 2 if value > 2 else value + 1, None]
        case float():
            return [value / 8 or 0.5, None]
        case list():
            return [value[::-1]]
    return []


def build(values):
    """The model of a config.json that holds `values`. A weight depends on its name and shape alone."""
    return _model(_config(values))


def _config(values):
    values = copy.deepcopy(values)
    if values["model_type"] == "mistral" and "layer_types" in values:  # as AutoConfig.from_pretrained does
        values["model_type"] = "ministral"
    return transformers.AutoConfig.for_model(**values)


def _model(config):
    auto = transformers.AutoModelForImageTextToText if config.sub_configs else transformers.AutoModelForCausalLM
    with no_init_weights():  # which also leaves the tables untied
        model = auto.from_config(config, dtype=torch.float32, attn_implementation="eager")
    model.tie_weights()
    for name, tensor in saved_tensors(model.requires_grad_(False)).items():
        if tensor.is_floating_point():
            tensor.copy_(_weight(name, tensor.shape))
        elif "tid2eid" in name:  # DeepSeek-V4's table of each token's experts
            tensor.random_(config.n_routed_experts, generator=torch.Generator().manual_seed(0))
    return model.eval()


def saved_tensors(model):
    """The parameters, with tied ones once, and the buffers that a checkpoint holds."""
    saved = model.state_dict()
    return dict(model.named_parameters()) | {name: buffer for name, buffer in model.named_buffers() if name in saved}


@functools.cache
def _weight(name, shape):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) > 1:
        return 2 * noise * shape[-1] ** -0.5
    return 0.25 * noise + ("norm" in name or "scal" in name)


def keys_read(values):
    """Each key of the text model that is read to make its config, build it or run it, with its present value."""
    config, base = _config(values), transformers.PreTrainedConfig
    text, plain_read, asked = config.get_text_config(), base.__getattribute__, set()

    def recorded_read(owner, key):
        if owner is text:
            asked.add(key)
        return plain_read(owner, key)

    # Setting up generation looks at every key, and changes no logit.
    generation = mock.patch.object(transformers.GenerationConfig, "from_model_config")
    with generation, mock.patch.object(base, "__getattribute__", recorded_read):
        _model(config)(torch.tensor([[1, 2]]))

    kind = type(text)
    for method in filter(None, (vars(each).get(name) for each in kind.__mro__ for name in _CONFIG_METHODS)):
        asked.update(argument or attribute for argument, attribute in _ARGUMENT.findall(inspect.getsource(method)))
    keys = {key for key in asked if not (key.startswith("_") or hasattr(base, key) or callable(getattr(kind, key, 0)))}
    keys |= {"rope_scaling", "per_layer_config", *kind.attribute_map}  # the first two are properties of every config
    return {key: getattr(text, key, None) for key in sorted(keys)}


def rope_keys_read():
    return sorted(set(_ROPE_KEY.findall(inspect.getsource(modeling_rope_utils))))
