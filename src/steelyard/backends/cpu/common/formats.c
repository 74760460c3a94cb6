// Formats by name, where a panel lies, and the repacking of a matrix at load.
#include "common/formats.h"

#include "common/awq_gptq.h"
#include "common/matmul_float.h"

EXPORT const Format* find_format(const char* name) {
    const Format* lists[] = {FLOAT_FORMATS, QUANTIZED_FORMATS, UNPACKED_FORMATS, DEQUANTIZED_FORMATS};
    for (size_t list = 0; list < sizeof lists / sizeof *lists; list++) {
        for (const Format* format = lists[list]; format->name; format++) {
            if (strcmp(format->name, name) == 0) return format;
        }
    }
    return NULL;
}

Weight expert_of(const Weight* experts, size_t index) {
    Weight expert = *experts;
    expert.bytes += index * expert.rows * expert.row_bytes;
    Table* tables[] = {&expert.tables.scales, &expert.tables.zeros, &expert.tables.offsets, &expert.tables.groups,
                       &expert.tables.whole};
    for (size_t table = 0; table < sizeof tables / sizeof *tables; table++) {
        if (tables[table]->bytes) tables[table]->bytes += index * tables[table]->stride;
    }
    return expert;
}

// What one row gives each plane.
EXPORT size_t plane_bytes_of(const Weight* matrix) {
    return (size_t)(matrix->width / matrix->format->block) * matrix->format->plane_bytes;
}

Panel panel_of(const Weight* matrix, int index) {
    size_t first = (size_t)index * PANEL;
    size_t plane_row_bytes = plane_bytes_of(matrix);
    size_t side_row_bytes = matrix->row_bytes - PLANES * plane_row_bytes;
    size_t pitch = matrix->rows * plane_row_bytes;
    return (Panel){
        .planes = matrix->bytes + first * plane_row_bytes,
        .pitch = pitch,
        .side = matrix->bytes + PLANES * pitch + first * side_row_bytes,
        .lanes = min_int(PANEL, matrix->rows - first),
        .width = matrix->width,
        .first_row = first,
        .rows = matrix->rows,
        .tables = &matrix->tables,
    };
}

static void repack_lines(const Weight* matrix, int first, int lines, uint8_t* stored, size_t line_bytes) {
    if (matrix->transposed) {
        for (int index = 0; index * PANEL < matrix->rows; index++) {
            Panel panel = panel_of(matrix, index);
            if (matrix->format->repack_column) {
                for (int line = 0; line < lines; line++) {
                    matrix->format->repack_column(&panel, first + line, stored + line * line_bytes);
                }
            } else {
                repack_columns(matrix->format->element, &panel, first, lines, stored, line_bytes);
            }
        }
        return;
    }
    if (matrix->format->repack) {
        for (int row = 0; row < lines; row += PANEL) {
            Panel panel = panel_of(matrix, (first + row) / PANEL);
            matrix->format->repack(&panel, stored + row * line_bytes, line_bytes);
        }
        return;
    }
    for (int index = 0; index * PANEL < matrix->rows; index++) {
        Panel panel = panel_of(matrix, index);
        for (int band = 0; band < lines; band++) {
            if (column_order(matrix)) {
                const int bits = matrix->format->plane_bytes * PLANES * 8 / BAND;
                scatter_band(bits, &panel, first + band, stored + band * line_bytes);
            } else {
                matrix->format->repack_band(&panel, first + band, stored + band * line_bytes);
            }
        }
    }
}

// Repacks a `Piece` (see backends/matrices.py) from `stored`, which it may overwrite. Its first row begins a panel.
EXPORT void repack(const Weight* stack, int matrix, int count, int first, int lines, uint8_t* stored,
                   size_t line_bytes) {
    for (int index = 0; index < count; index++) {
        Weight expert = expert_of(stack, matrix + index);
        repack_lines(&expert, first, lines, stored + (size_t)index * lines * line_bytes, line_bytes);
    }
}

// Writes out the values of `count` stored rows, which it may overwrite. `row` is a matrix of one row, to repack into.
EXPORT void decode_stored(const Weight* row, uint8_t* stored, int count, float* out) {
    const Panel panel = panel_of(row, 0);
    for (; count; count--, stored += row->row_bytes, out += row->width) {
        row->format->repack(&panel, stored, row->row_bytes);
        row->format->decode(&panel, 0, out);
    }
}
