// What the attention kernels share. A query is one head of one row, and a tile of them has one KV head, and rows of one
// span. Scores are multiplied by log2(e), so that the softmax takes powers of two.
// GROUP is the number of query heads for each KV head, and a tile has TILE_ROWS rows by TILE_HEADS of those.
#pragma once
#include "common/activations.slang"
#include "common/kv_cache.slang"
#include "common/span_tiles.slang"
#include "common/team.slang"

static const float LOG2_E = 1.44269504089;
// Both are finite, so that no difference of them is NaN, and a masked score weighs nothing beside either.
static const float NO_SCORE = -1e30;
static const float MASKED = -3e38;

static const uint HEAD_TILES = (GROUP + TILE_HEADS - 1) / TILE_HEADS;

float capped(float score) { return SOFT_CAP != 0 ? soft_capped(score, LOG2_E * p.op.soft_cap) : score; }

// The earliest position that the token at `position` sees.
int first_seen(int position) {
    const int window = p.op.cache.window;
    return CHUNKED != 0 ? position / window * window : max(0, position + 1 - window);
}

// The factor on a head's weighted values, given its weights' sum and the score that they are relative to.
float normalizer(uint head, float sum, float peak) {
    if (p.op.sinks.present) sum += exp2(min(LOG2_E * p.op.sinks.at(head) - peak, 100));
    return 1 / sum;
}

// Queries are numbered by row and then head. Past the last, they repeat others, and are not written.
struct Queries {
    int first_row, rows;
    int first_position;
    uint kv_head, first_head;  // the second is within the group
    int* block_table;

    // `heads` numbers the tiles of a row's heads.
    __init(int first_row, int rows, uint heads) {
        const RowEntry row = p.op.step.rows[first_row];
        this.first_row = first_row;
        this.rows = rows;
        first_position = row.position;
        kv_head = heads / HEAD_TILES;
        first_head = heads % HEAD_TILES * TILE_HEADS;
        block_table = p.op.cache.block_table(p.op.step, row);
    }

    bool has(uint query) { return query / TILE_HEADS < rows && first_head + query % TILE_HEADS < GROUP; }
    int row_within(uint query) { return min(int(query / TILE_HEADS), rows - 1); }
    uint head(uint query) { return kv_head * GROUP + min(first_head + query % TILE_HEADS, GROUP - 1); }
    int position(uint query) { return first_position + row_within(query); }
    // Among all the step's.
    int number(uint query) { return (first_row + row_within(query)) * p.op.cache.heads * GROUP + head(query); }

    float4 scaled(uint query, uint channel) {
        return LOG2_E * p.op.scale * load4(row_of(p.op.q, number(query), KEY_SIZE) + channel);
    }
    float* result(uint query) { return row_of(p.op.out, number(query), VALUE_SIZE); }

    // Some query sees each position from the first to the last, so those have been written. Others read as the nearest.
    property int first {
        get { return first_seen(first_position); }
    }
    property int last {
        get { return first_position + rows - 1; }
    }
    int nearest(int position) { return clamp(position, first, last); }
    Page page_of(int position) { return p.op.cache.page(block_table[uint(nearest(position)) / PAGE], kv_head); }
    uint place_of(int position) { return uint(nearest(position)) % PAGE; }
};

// A tile of the spans that prefill. The last come first, since they have the most keys.
SpanTile prefill_tile(uint number) {
    const StepView step = p.op.step;
    const int tiles = step.header.rows / TILE_ROWS + step.header.spans;
    return SpanTile(step, tiles - 1 - int(number), TILE_ROWS, step.kinds.decode_spans);
}
