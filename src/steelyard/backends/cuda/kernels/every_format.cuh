// For kernels that take a format as a template argument.
#pragma once
#include "gguf_formats.cuh"
#include "packed_formats.cuh"
#include "rotated_formats.cuh"
