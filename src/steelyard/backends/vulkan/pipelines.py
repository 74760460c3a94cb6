"""Compute pipelines: SPIR-V, built by the driver for its device. Drivers keep those in caches of their own."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import vulkan as vk

from steelyard.backends import host_resources
from steelyard.backends.vulkan.compiler import binaries
from steelyard.backends.vulkan.device import Device
from steelyard.backends.vulkan.features import PARAMETER_BYTES
from steelyard.backends.vulkan.launch import Shader

_MOST_BUILDERS = 8


class Pipelines:
    """They share one layout, of push constants alone: shaders reach memory by its addresses."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._built: dict[Shader, Any] = {}
        constants = vk.VkPushConstantRange(stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT, size=PARAMETER_BYTES)
        info = vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=[constants])
        self.layout = device.own(vk.vkCreatePipelineLayout(device.handle, info, None), vk.vkDestroyPipelineLayout)

    def __getitem__(self, shader: Shader) -> Any:
        return self._built[shader]

    def load(self, shaders: Iterable[Shader]) -> None:
        """Compile the shaders, unless they are cached, and build their pipelines."""
        missing = (shader for shader in shaders if shader not in self._built)
        compiled = binaries(missing, self._device.features.subgroup_size)
        with ThreadPoolExecutor(min(_MOST_BUILDERS, host_resources.available_threads())) as pool:
            self._built.update(zip(compiled, pool.map(self._build, compiled.values()), strict=True))

    def _build(self, code: bytes) -> Any:
        device = self._device
        module = vk.vkCreateShaderModule(
            device.handle, vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code), None
        )
        try:
            size = device.features.subgroup_size
            stage = vk.VkPipelineShaderStageCreateInfo(
                pNext=vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=size),
                flags=vk.lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
                stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
                module=module,
                pName="main",
            )
            info = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout)
            (pipeline,) = vk.vkCreateComputePipelines(device.handle, vk.ffi.NULL, 1, [info], None)
            return device.own(pipeline, vk.vkDestroyPipeline)
        finally:
            vk.vkDestroyShaderModule(device.handle, module, None)
