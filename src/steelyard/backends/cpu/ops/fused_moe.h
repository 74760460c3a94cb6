// The parts of the experts' kernel that fused_moe_worker.c uses too.
#pragma once

#include "common/step.h"

// Has the pool's waiting threads prefetch the gate and up of some experts, which may be -1 or another rank's.
void prefetch_inner(Pool* pool, const FusedMoeArgs* op, const int32_t* experts, int count);

// Runs the op. If there is a `before_last`, it is called before the last matmul, to say what to prefetch after that.
void run_experts(const Context* ctx, const FusedMoeArgs* op, void (*before_last)(void*), void* argument);
