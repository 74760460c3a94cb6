// Every weight format, for kernels that take one as a template argument.
#pragma once
#include "formats/gguf.cuh"
#include "formats/gguf_fp4.cuh"
#include "formats/gguf_iq1.cuh"
#include "formats/gguf_iq2.cuh"
#include "formats/gguf_iq3.cuh"
#include "formats/gguf_nibbles.cuh"
#include "formats/gguf_ternary.cuh"
#include "formats/packed.cuh"
#include "formats/rotated.cuh"
