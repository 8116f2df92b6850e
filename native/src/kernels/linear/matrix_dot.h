/* The linear layer in AMX's matrix registers, for weights of any format. A strip is expanded a chunk at a time into the
 * first cache, where every slab of operands meets it. A slab is one byte each of 16 tokens: fine ones have two. */
#pragma once
#include "packed_dot.h"

#define MIN_MATRIX_TOKENS 9 /* with fewer, vectors are as quick */
#define CHUNK_GROUPS 12
#define MAX_SLABS 16
#define EXPANDED_AHEAD 2 /* groups: a matrix register cannot be loaded from stores that are still under way */
#define OPERANDS_AHEAD 2 /* groups */
#define WEIGHTS_AHEAD 16384 /* bytes */

INLINE bool takes_matrices(const operand *x) { return x->tokens >= MIN_MATRIX_TOKENS && may_use_amx(); }

/* ---- Operands: [2 planes][groups][tokens][64] signed bytes, the low ones first ---- */

INLINE char *plane_at(const operand *x, int plane, int64_t token) {
    return (char *)x->codes + plane * x->tokens * x->width + token * GROUP;
}

static void set_matrix_operand(const operand *to, int64_t token, const int16_t *codes) {
    const int64_t width = to->width, tokens = to->tokens;
    const bool fine = to->fine[token];
    char *low = plane_at(to, 0, token), *high = plane_at(to, 1, token);
    for (int64_t i = 0; i < width; i += GROUP) {
        const vi16 front = v_load16(codes + i), back = v_load16(codes + i + HALVES);
        v_store(low + i * tokens, v_quad_bytes((vi32)front, (vi32)back));
        if (fine) v_store(high + i * tokens, v_quad_bytes((vi32)((front + 128) >> 8), (vi32)((back + 128) >> 8)));
    }
    to->offsets[token] = bias_offset(codes, width, to->bits < 8 ? code_bias(to->bits) : 128);
}

/* Some neighbouring tokens. A slab's spare rows hold whatever lies there, and their sums are never read. */
typedef struct {
    int64_t first_token, end_token;
    int count;
    const char *operands[MAX_SLABS]; /* of group 0 */
    bool is_high[MAX_SLABS + 1]; /* a slab of high bytes follows that of its low ones */
} slab_list;

/* As many of the tokens as fit. */
static slab_list list_slabs(const operand *x, int64_t first_token, int64_t end) {
    slab_list list = {.first_token = first_token};
    for (int64_t token = first_token; token < end; token += BLOCK) {
        const int64_t tokens = min64(BLOCK, end - token);
        const int planes = memchr(x->fine + token, true, tokens) ? 2 : 1;
        if (list.count + planes > MAX_SLABS) break;
        for (int plane = 0; plane < planes; plane++, list.count++) {
            list.operands[list.count] = plane_at(x, plane, token);
            list.is_high[list.count] = plane;
        }
        list.end_token = token + tokens;
    }
    return list;
}

/* ---- Weights ---- */

typedef vi32 group_weights[STRIP][BLOCK]; /* a matrix register for each panel */

/* A matrix's strips follow each other in its streams, so reading and fetching both go straight on. */
typedef struct {
    const uint8_t *next; /* group, in the first stream */
    uintptr_t fetched;
    int64_t stream;
} weight_reader;

/* In each stream. */
INLINE int group_lines(int bits) { return (int)(STRIP * streamed_panel_bytes(GROUP, bits, STRIP) / 64); }

INLINE void fetch_weights(weight_reader *reader, int lines, const int bits) {
    for (int line = 0; line < lines; line++, reader->fetched += 64) {
        UNROLLED for (int s = 0; s < matrix_streams(bits, STRIP); s++)
            prefetch_far((void *)reader->fetched, s * reader->stream);
    }
}

INLINE void expand_group(group_weights out, weight_reader *reader, const int bits) {
    UNROLLED for (int i = 0; i < STRIP * 4; i++) {
        const int panel = i / 4, quad = i % 4;
        const uint8_t *stored = reader->next + panel * BLOCK_BYTES + code_offset(0, 4 * quad);
        vi32 weights[GROUP_BLOCKS];
        if (bits < 8) expand(weights, stored, reader->stream, bits);
        UNROLLED for (int b = 0; b < GROUP_BLOCKS; b++) {
            if (bits == 8) weights[b] = v_load(stored + weight_block_at(b, STRIP, reader->stream));
            out[panel][4 * b + quad] = weights[b];
        }
    }
    reader->next += 64 * group_lines(bits);
}

/* ---- The product. Registers 0 to 3 have the sums of two slabs, 4 and 5 their operands, and 6 and 7 the weights ----
 */

typedef vi32 slab_sums[STRIP][BLOCK]; /* by panel and token */

/* Some slabs, and one strip. */
typedef struct {
    const operand *x;
    slab_list slabs;
    weight_reader reader;
    const int32_t *row_scales;
    int32_t *out; /* of token 0 */
    int64_t out_stride;
    slab_sums sums[MAX_SLABS];
} strip_product;

INLINE void resume_sums(slab_sums *sums, bool is_first, bool both) {
    if (is_first) {
        m_zero(0);
        m_zero(1);
        m_zero(2);
        m_zero(3);
        return;
    }
    m_load(0, sums[0][0]);
    m_load(1, sums[0][1]);
    if (!both) return;
    m_load(2, sums[1][0]);
    m_load(3, sums[1][1]);
}

INLINE void save_sums(slab_sums *sums, bool both) {
    m_store(0, sums[0][0]);
    m_store(1, sums[0][1]);
    if (!both) return;
    m_store(2, sums[1][0]);
    m_store(3, sums[1][1]);
}

/* A load must wait for the last product with its register, so any wait for the second cache would come on top. */
INLINE void add_group(group_weights weights, const char *const *slabs, int64_t group, int64_t group_bytes, bool both) {
    const int64_t at = group * group_bytes, ahead = at + OPERANDS_AHEAD * group_bytes;
    UNROLLED for (int r = 0; r < BLOCK; r++) prefetch(slabs[0], ahead + 64 * r);
    m_load(4, slabs[0] + at);
    m_load(6, weights[0]);
    m_dot_add(0, 4, 6);
    m_load(7, weights[1]);
    m_dot_add(1, 4, 7);
    if (!both) return;
    UNROLLED for (int r = 0; r < BLOCK; r++) prefetch(slabs[1], ahead + 64 * r);
    m_load(5, slabs[1] + at);
    m_dot_add(2, 5, 6);
    m_dot_add(3, 5, 7);
}

/* The lines that some tokens' results will go to. Returns the next token. */
INLINE int64_t fetch_outputs(const strip_product *p, int64_t token, int64_t tokens) {
    for (const int64_t end = min64(token + tokens, p->slabs.end_token); token < end; token++) {
        UNROLLED for (int v = 0; v < STRIP; v++) prefetch_far(p->out + token * p->out_stride, 64 * v);
    }
    return token;
}

/* Memory is slower than the products, so fetching is spread over all of them. */
INLINE void sum_strip(strip_product *p, const int bits) {
    weight_reader reader = p->reader;
    const int64_t groups = p->x->width / GROUP, group_bytes = p->x->tokens * GROUP;
    const int64_t each = ceil_div(groups, ceil_div(groups, CHUNK_GROUPS)), outputs = ceil_div(2 * BLOCK, groups);
    const int sweeps = (p->slabs.count + 1) / 2;
    group_weights chunk[CHUNK_GROUPS];
    for (int64_t first = 0, unfetched = p->slabs.first_token; first < groups; first += each) {
        const int64_t count = min64(each, groups - first);
        for (int sweep = 0; sweep < sweeps; sweep++) {
            const bool both = 2 * sweep + 1 < p->slabs.count, expands = sweep == 0;
            const int lines = group_lines(bits) * (sweep + 1) / sweeps - group_lines(bits) * sweep / sweeps;
            resume_sums(p->sums + 2 * sweep, first == 0, both);
            for (int64_t next = 0, g = expands ? -EXPANDED_AHEAD : 0; g < count; next++, g++) {
                if (next < count) {
                    fetch_weights(&reader, lines, bits);
                    unfetched = fetch_outputs(p, unfetched, outputs);
                    if (expands) expand_group(chunk[next], &reader, bits);
                }
                if (g >= 0) add_group(chunk[g], p->slabs.operands + 2 * sweep, first + g, group_bytes, both);
            }
            save_sums(p->sums + 2 * sweep, both);
        }
    }
    p->reader = reader;
}

static void finish_strip(const strip_product *p) {
    const operand x = *p->x; /* a copy, which stores cannot alias */
    const int64_t end = p->slabs.end_token, out_stride = p->out_stride;
    const int plain_shift = x.bare_sums ? 0 : shift_for(x.width, 127);
    const int fine_shift = x.bare_sums ? 0 : shift_for(x.width, fine_limit(x.width));
    for (int64_t slab = 0, token = p->slabs.first_token; token < end; slab += 1 + p->slabs.is_high[slab + 1]) {
        for (int r = 0; r < BLOCK && token < end; r++, token++) {
            const bool fine = x.fine[token];
            const uint32_t offset = (uint32_t)x.offsets[token];
            int32_t *out = p->out + token * out_stride;
            UNROLLED for (int v = 0; v < STRIP; v++) {
                vu32 sum = (vu32)p->sums[slab][v][r] + offset;
                if (fine) sum += (vu32)p->sums[slab + 1][v][r] << 8;
                store_scaled(out + v * LANES, (vi32)sum, p->row_scales + v * LANES, fine ? fine_shift : plain_shift);
            }
        }
    }
}

/* The arguments are those of `linear`. */
static void multiply_matrices(const operand *x, int64_t first_token, int64_t tokens, const intattn_matrix *matrix,
                              int64_t first_panel, int64_t panels, int32_t *out, int64_t out_stride) {
    const int bits = matrix->bits;
    const int64_t panel_bytes = streamed_panel_bytes(x->width, bits, STRIP), end = first_token + tokens;
    strip_product p;
    p.x = x;
    p.out_stride = out_stride;
    p.reader.stream = padded_rows(matrix->rows) / BLOCK * panel_bytes;
    m_begin();
    for (int64_t token = first_token; token < end; token = p.slabs.end_token) {
        p.slabs = list_slabs(x, token, end);
        p.reader.next = matrix->panels + first_panel * panel_bytes;
        p.reader.fetched = (uintptr_t)p.reader.next + WEIGHTS_AHEAD;
        for (int64_t r = first_panel * BLOCK; r < (first_panel + panels) * BLOCK; r += STRIP * BLOCK) {
            p.row_scales = matrix->row_scales + r;
            p.out = out + r;
            UNROLLED for (int v = 0; v < STRIP; v++) prefetch(p.row_scales, 64 * v);
            if (bits == 4)
                sum_strip(&p, 4);
            else if (bits == 6)
                sum_strip(&p, 6);
            else
                sum_strip(&p, 8);
            finish_strip(&p);
        }
    }
    m_end();
}
