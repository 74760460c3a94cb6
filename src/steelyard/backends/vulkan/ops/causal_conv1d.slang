// The causal convolution before a recurrence. The grid is (channels, tile of a span's rows), and a thread has one
// channel. Only a span's first tile reads its history, so that one writes all the new ones.
#include "common/activations.slang"
#include "common/snapshots.slang"
#include "common/span_tiles.slang"

static const int EARLIER = TAPS - 1;

// One column of a row-major buffer.
struct Column {
    float* top;
    int pitch;

    // Of buffers that lie side by side.
    __init(Pieces pieces, int index) {
        top = pieces.data[0];
        pitch = 0;
        [ForceUnroll] for (int i = 0; i < MAX_PIECES; i++) {
            if (index >= 0 && index < pieces.widths[i]) {
                top = pieces.data[i] + index;
                pitch = pieces.widths[i];
            }
            index -= pieces.widths[i];
        }
    }

    float* at(int row) { return row_of(top, row, pitch); }
};

struct Channel {
    int index;
    SpanEntry span;
    Column x;
    float before[EARLIER];  // the tile's first row

    float* kept(int slot, int i) { return row_of(p.history, slot * EARLIER + i, p.channels) + index; }

    // For a span's first tile: writes the history after so many of the span's rows.
    void keep(int slot, int rows) {
        [ForceUnroll] for (int i = 0; i < EARLIER; i++) {
            const int row = rows - EARLIER + i;
            float value = *x.at(span.first_row + max(row, 0));
            [ForceUnroll] for (int j = 0; j < EARLIER; j++) value = row == j - EARLIER ? before[j] : value;
            *kept(slot, i) = value;
        }
    }
};

KERNEL void causal_conv1d(uint3 group: SV_GroupID) {
    const SpanTile tile = SpanTile(p.step, group.y, TILE_ROWS, 0);
    const SpanEntry span = tile.span;
    const int index = group.x * THREADS + thread();
    if (tile.rows <= 0 || index >= p.channels) return;

    Channel channel = { index, span, Column(p.inputs, index), {} };
    float recent[EARLIER + TILE_ROWS];
    [ForceUnroll] for (int i = 0; i < EARLIER; i++) {
        if (tile.first > 0)
            channel.before[i] = *channel.x.at(tile.first_row - EARLIER + i);
        else if (span.source_slot >= 0)
            channel.before[i] = *channel.kept(span.source_slot, i);
        recent[i] = channel.before[i];
    }
    [ForceUnroll] for (int i = 0; i < TILE_ROWS; i++)
        recent[EARLIER + i] = *channel.x.at(tile.first_row + min(i, tile.rows - 1));
    float taps[TAPS];
    [ForceUnroll] for (int i = 0; i < TAPS; i++) taps[i] = p.taps.at(index * TAPS + i);
    const float bias = p.bias.at_or(index, 0);

    const Column y = Column(p.outs, index);
    [ForceUnroll] for (int row = 0; row < TILE_ROWS; row++) {
        float sum = bias;
        [ForceUnroll] for (int i = 0; i < TAPS; i++) sum += taps[i] * recent[row + i];
        if (row < tile.rows) *y.at(tile.first_row + row) = activation(ACTIVATION, sum);
    }
    if (tile.first > 0) return;
    int rows = 1;
    for (; rows < span.rows && slot_after(p.step, span.first_row + rows - 1) >= 0; rows++)
        channel.keep(slot_after(p.step, span.first_row + rows - 1), rows);
    if (span.snapshot_rows >= rows) channel.keep(span.snapshot_slot, span.snapshot_rows);
    channel.keep(span.own_slot, span.rows);
}
