"""Random LoRA adapters, saved as PEFT and llama.cpp save them, with their merged models as oracles."""

import copy
import json

import gguf
import torch
from safetensors.torch import save_file

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
EVERY_LINEAR = (*ATTENTION, "gate_proj", "up_proj", "down_proj")


class Lora:
    def __init__(self, model, rank=16, alpha=8, modules=EVERY_LINEAR, seed=0, dtype=torch.float32):
        generator = torch.Generator().manual_seed(seed)

        def factor(rows, width):
            return (torch.randn(rows, width, generator=generator) * width**-0.5).to(dtype)

        self.rank = rank
        self.alpha = alpha
        self.config = model.config
        self.factors = {
            name: (factor(rank, module.weight.shape[1]), factor(module.weight.shape[0], rank))
            for name, module in model.named_modules()
            if name.endswith(modules)
        }
        self.merged = copy.deepcopy(model)
        for name, (a, b) in self.factors.items():
            self.merged.get_submodule(name).weight += alpha / rank * b.float() @ a.float()

    def save(self, folder, tensors=(), **settings):
        folder.mkdir(parents=True)
        config = {"peft_type": "LORA", "r": self.rank, "lora_alpha": self.alpha, "base_model_name_or_path": "org/base"}
        (folder / "adapter_config.json").write_text(json.dumps(config | settings))
        stored = dict(tensors)
        for name, (a, b) in self.factors.items():
            stored[f"base_model.model.{name}.lora_A.weight"] = a
            stored[f"base_model.model.{name}.lora_B.weight"] = b
        save_file(stored, folder / "adapter_model.safetensors")
        return folder

    def save_gguf(self, path, arch=None):
        arch = arch or self.config.model_type
        writer = gguf.GGUFWriter(path, arch)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, self.alpha)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], self.config.num_hidden_layers)
        for name, (a, b) in self.factors.items():
            if arch == "llama" and name.endswith(("q_proj", "k_proj")):  # the two halves of each head, interleaved
                b = b.reshape(-1, 2, self.config.head_dim // 2, self.rank).swapaxes(1, 2).reshape(b.shape)
            writer.add_tensor(f"{names.get_name(name)}.weight.lora_a", a.numpy())
            writer.add_tensor(f"{names.get_name(name)}.weight.lora_b", b.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path
