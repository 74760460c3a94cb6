"""Tiny models that see, with `transformers`' own processors as the oracle of their prompts and pixels."""

import io
import json

import numpy as np
import PIL.Image
import torch
import transformers
from models import qwen4_cases
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from support import chat, tiny, zoo
from support.families import skip_unless_transformers_has

TEXT = tiny.SHAPE | {"vocab_size": 352, "num_hidden_layers": 3, "head_dim": 32, "pad_token_id": None}
TOWER = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_QWEN_TOWER = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "depth": 3,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 96,
    "num_position_embeddings": 25,
}
_GEMMA4_TOWER = TOWER | {"hidden_size": 64, "num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 240}
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]


def _qwen_processor():
    return Qwen2VLImageProcessorPil(size={"shortest_edge": 256, "longest_edge": 4096}, patch_size=4)


def _mrope(sections, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **others}}


def _gemma4(model_type, tower, **text):
    layers = {"sliding_window": 40, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
    text = TEXT | layers | {"global_head_dim": 64, "pad_token_id": 0, "hidden_size_per_layer_input": 0} | text
    settings = {"model_type": model_type, "text_config": text, "vision_config": tower, "audio_config": None}
    return ["<|image|>", "<|image>", "<image|>"], "<|image|>", settings, _gemma4_processor


def _gemma4_processor(patch_size=4, pooling_kernel_size=3):
    return Gemma4ImageProcessorPil(patch_size=patch_size, pooling_kernel_size=pooling_kernel_size, max_soft_tokens=70)


# For each: its special tokens, the image's first; what its template writes; its config; its image processor.
FAMILIES = {
    "idefics3": (
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES[:18]],
        "<image>",
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER | {"image_size": 32}},
        lambda: Idefics3ImageProcessorPil(size={"longest_edge": 90}, max_image_size={"longest_edge": 32}),
    ),
    "gemma3": (
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
        {
            "text_config": TEXT | {"sliding_window": 40, "num_hidden_layers": 6, "query_pre_attn_scalar": 32},
            "vision_config": TOWER | {"image_size": 84, "patch_size": 6, "vision_use_head": False},
            "mm_tokens_per_image": 49,
        },
        lambda: Gemma3ImageProcessorPil(size={"height": 84, "width": 84}, image_seq_length=49),
    ),
    "gemma4": _gemma4("gemma4", _GEMMA4_TOWER | {"standardize": True}, use_bidirectional_attention="vision"),
    "gemma4_edge": _gemma4(
        "gemma4",
        _GEMMA4_TOWER | {"use_clipped_linears": True},
        hidden_size_per_layer_input=16,
        vocab_size_per_layer_input=352,
    ),
    "gemma4_unified": _gemma4(
        "gemma4_unified",
        {"patch_size": 4, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 80},
        use_bidirectional_attention="vision",
    ),
    "mistral3": (
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
        {
            "text_config": TEXT | {"model_type": "mistral"},
            "vision_config": TOWER | {"model_type": "pixtral", "num_hidden_layers": 3, "image_size": 72},
        },
        lambda: PixtralImageProcessorPil(size={"longest_edge": 72}, patch_size=4),
    ),
    "qwen3_vl": (
        _QWEN_TOKENS,
        _QWEN_IMAGE,
        {"text_config": TEXT | _mrope([6, 5, 5]), "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}},
        _qwen_processor,
    ),
    "qwen3_5": (
        _QWEN_TOKENS,
        _QWEN_IMAGE,
        {
            "text_config": zoo.settings("qwen3_5_text", narrow=True)
            | TEXT
            | {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
            | _mrope([3, 3, 2], partial_rotary_factor=0.5),
            "vision_config": _QWEN_TOWER,
        },
        _qwen_processor,
    ),
    "qwen4_exp": (
        _QWEN_TOKENS,
        _QWEN_IMAGE,
        {
            "text_config": qwen4_cases.CASES["flash-next"][1]
            | TEXT
            | {"layer_types": ["linear_attention", "linear_attention", "full_attention"], "eos_token_id": 7}
            | _mrope([2, 1, 1], partial_rotary_factor=0.25),
            "vision_config": _QWEN_TOWER,
        },
        _qwen_processor,
    ),
}
TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}\
{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def asking(*parts):
    content = [{"type": "text", "text": it} if isinstance(it, str) else {"type": "image", "image": it} for it in parts]
    return [{"role": "user", "content": content}]


def picture(width, height, seed=0):
    """Blotches of colour, which survive scaling."""
    coarse = np.random.default_rng(seed).integers(256, size=(height // 5 + 1, width // 5 + 1, 3), dtype=np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.Resampling.NEAREST)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


class Seeing:
    def __init__(self, family, folder):
        skip_unless_transformers_has(family.removesuffix("_edge"))
        self.family = family
        self.folder = folder
        tokens, written, settings, processor = FAMILIES[family]
        tokenizer = chat.byte_tokenizer()
        tokenizer.add_special_tokens(tokens)
        self.token_id = tokenizer.token_to_id(tokens[0])
        key = "image_token_index" if family in ("gemma3", "mistral3") else "image_token_id"
        settings = {"model_type": family, key: self.token_id} | json.loads(json.dumps(settings))
        config = transformers.AutoConfig.for_model(**settings)
        self.model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        self.model.eval().requires_grad_(False)
        generator = torch.Generator().manual_seed(0)
        for name, parameter in self.model.named_parameters():
            if parameter.ndim > 1:
                size = 1 if "embed" in name and "patch" not in name else 1.5 * parameter[0].numel() ** -0.5
                parameter.normal_(0, 0.2 if "embed_tokens" in name else size, generator=generator)
            else:
                is_scale = "norm" in name or "ln_" in name or "_ln" in name
                parameter.normal_(1.0 if is_scale and "bias" not in name else 0.0, tiny.SPREAD, generator=generator)
        for name, buffer in self.model.named_buffers():
            if name.endswith(("_min", "_max")):  # near enough to zero to clip many values
                buffer.uniform_(0.8, 1.6, generator=generator).mul_(-1 if name.endswith("_min") else 1)
            elif ".std_" in name:
                buffer.normal_(1, 0.5, generator=generator)
        self.model.save_pretrained(folder)
        self.image_processor = processor()
        self.image_processor.save_pretrained(folder)
        chat.add_tokenizer(folder, TEMPLATE.replace("IMAGE", written))
        tokenizer.save(str(folder / "tokenizer.json"))
        self._tokenizer = tokenizer
        self._template = TEMPLATE.replace("IMAGE", written)

    def logits(self, inputs):
        if self.family == "gemma4_unified":  # whose `forward` alone lets every layer see ahead, unlike its `generate`
            ids = inputs["input_ids"]
            masks = self.model.create_masks_for_generate(
                self.model.config, self.model.get_input_embeddings()(ids), None, None, None, inputs["mm_token_type_ids"]
            )
            inputs = inputs | {"attention_mask": masks}
        return self.model(**inputs).logits[0].numpy()

    def inputs(self, messages, images):
        """The ids and the pixels of a chat, as `transformers` prepares them."""
        names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
        extra = {"extra_special_tokens": names} if self.family == "gemma3" else {}
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=self._tokenizer, **extra)
        text = tokenizer.apply_chat_template(
            messages, chat_template=self._template, tokenize=False, add_generation_prompt=True
        )
        if self.family == "mistral3":  # its whole processor needs torchvision, as Qwen's does
            inputs = self.image_processor(images, patch_size=8, return_tensors="pt")
            grids = [[["[IMG]"] * (width // 8)] * (height // 8) for height, width in inputs["image_sizes"].tolist()]
            texts = ["[IMG_BREAK]".join(map("".join, grid)) + "[IMG_END]" for grid in grids]
            text = "".join(before + new for before, new in zip(text.split("[IMG]"), [*texts, ""], strict=True))
            return {**inputs, "input_ids": torch.tensor([tokenizer.encode(text)])}
        if self.family.startswith("gemma4"):
            # The unified model's processor needs torchvision. It is the other's, with a whole token as a patch.
            processor = _gemma4_processor(12, 1) if self.family == "gemma4_unified" else self.image_processor
            inputs = dict(processor(images, return_tensors="pt"))
            texts = [f"<|image>{'<|image|>' * count}<image|>" for count in inputs.pop("num_soft_tokens_per_image")]
            text = "".join(before + new for before, new in zip(text.split("<|image|>"), [*texts, ""], strict=True))
            ids = torch.tensor([tokenizer.encode(text)])
            return {**inputs, "input_ids": ids, "mm_token_type_ids": (ids == self.token_id).int()}
        if self.family.startswith("qwen"):
            inputs = self.image_processor(images, return_tensors="pt")
            counts = [*(inputs["image_grid_thw"].prod(1) // 4).tolist(), 0]
            text = "".join(a + "<|image_pad|>" * n for a, n in zip(text.split("<|image_pad|>"), counts, strict=True))
            ids = torch.tensor([tokenizer.encode(text)])
            return {**inputs, "input_ids": ids, "mm_token_type_ids": (ids == self.token_id).int()}
        kind, settings = {
            "idefics3": (transformers.Idefics3Processor, {"image_seq_len": 16}),
            "gemma3": (transformers.Gemma3Processor, {"image_seq_length": 49}),
        }[self.family]
        return dict(kind(self.image_processor, tokenizer, **settings)(text=text, images=[images], return_tensors="pt"))
