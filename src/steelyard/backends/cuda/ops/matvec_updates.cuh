// What a stage of `matvec` does for LoRA adapters. Once its token has come, the last blocks each shrink it by one row
// of a first factor. Once a block has multiplied, each thread expands the output that it finishes.
#pragma once
#include "common/adapters.cuh"
#include "ops/matvec_results.cuh"
#include "ops/matvec_token.cuh"

// The updates of a launch's stages, and the token's adapter.
struct Adapter {
    const Updates* stages;
    int number;
};

struct NotUpdated {
    DEVICE NotUpdated(const Adapter&, int, const Token&) {}
    DEVICE void prefetch_first_factor() const {}
    DEVICE void prepare(ProductRow) const {}
    DEVICE void shrink(const u16*) const {}
    DEVICE float expand(ProductRow) const { return 0; }
};

// T and RUNS are the token's, and S is the factors' type.
template <class T, int RUNS, class S>
struct Updated {
    const Updates& updates;
    const Token& token;
    int adapter;

    DEVICE Updated(const Adapter& adapter, int stage, const Token& token)
        : updates(adapter.stages[stage]), token(token), adapter(adapter.number) {}

    // Calls body(update, out, rank) for each of the block's values of the shrunk token.
    template <class Body>
    DEVICE void each_rank(Body body) const {
#pragma unroll 1
        for (int i = gridDim.x - 1 - blockIdx.x; i < updates.outs * updates.pitch; i += gridDim.x) {
            const int out = (i >= updates.pitch) + (i >= 2 * updates.pitch);
            const int rank = i - out * updates.pitch;
            const Update& update = update_of(updates, out, adapter);
            if (rank < update.rank) body(update, out, rank);
        }
    }

    DEVICE void prefetch_first_factor() const {
        each_rank([&](const Update& update, int, int rank) {
            const Vector a = {update.a, update.a_type};
            prefetch_values(a, rank * token.width, token.width, threadIdx.x, Consumers::THREADS);
        });
    }
    DEVICE void prepare(ProductRow at) const {
        const Update& update = update_of(updates, at.which, adapter);
        prefetch_values({update.b, update.b_type}, at.row * update.rank, update.rank, 0, 1);
    }
    DEVICE void shrink(const u16* x) const {
        each_rank([&](const Update& update, int out, int rank) {
            auto read = [&](int column) { return load_as<S>(update.a, rank * token.width + column); };
            auto factor = Share<RUNS, Consumers>::read(token.width, read);
            float sum = 0;
            factor.each_run([&](int run, int column) {
                const Vec8 values = load_as<T>(x, column);
#pragma unroll
                for (int i = 0; i < 8; i++) sum += values.at[i] * factor.runs[run].at[i];
            });
            sum = Consumers::sum(sum) * token.operand.scale * update.scale;
            volatile float* shrunk = shrunk_of(updates, out, 0);
            if (threadIdx.x == 0) shrunk[rank] = sum;
            Consumers::sync();
        });
    }
    // A whole warp calls this.
    DEVICE float expand(ProductRow at) const { return expand_when_shrunk<S>(updates, at.which, adapter, 0, at.row); }
};
