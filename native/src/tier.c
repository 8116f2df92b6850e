/* Compiled once for each tier, with its instruction set's flags. Everything but the table is static. */
#include "kernels/attention/stages.h"
#include "kernels/rows/delta_rule.h"
#include "kernels/rows/encoder_rows.h"
#include "kernels/linear/feedback.h"
#include "kernels/linear/linear.h"
#include "kernels/rows/logit_rows.h"
#include "kernels/attention/fast/stages.h"
#include "kernels/probe.h"
#include "kernels/rows/requant.h"
#include "kernels/rows/steps.h"

const intattn_tier TIER_SYMBOL = {
    .name = TIER_NAME,
    .features = TIER_FEATURES,
    .flip = CODE_FLIP,
    .strip = STRIP,
    .lanes = LANES,
    .owned_tokens = OWNED_TOKENS,
    .counters = counters,
    .score = score_row,
    .softmax = softmax_row,
    .prob_v = prob_v_row,
    .requant = requant,
    .requant64 = requant64,
    .rmsnorm = rmsnorm,
    .swiglu = swiglu,
    .residual = residual,
    .widen = widen,
    .narrow = narrow,
    .read_floats = read_floats,
    .write_singles = write_singles,
    .attention = {&INT8_STAGES, &WIDE_STAGES, &FAST_STAGES},
    .int8_steps = &int8_steps,
    .fast_steps = &fast_steps,
    .rotate = rotate,
    .unrotate = unrotate,
    .apply_gains = apply_gains,
    .sigmoid_gate = sigmoid_gate,
    .claim = claim,
    .convolve = convolve,
    .unit_codes = unit_codes,
    .delta_rule = delta_rule,
    .set_operand = set_operand,
    .linear = linear,
    .to_logits = to_logits,
    .token_weights = token_weights,
    .best_token = best_token,
    .compress_nodes = compress_nodes,
    .land = land,
    .normalise = normalise,
    .add_squares = add_squares,
    .factor_square = factor_square,
    .round_square = round_square,
    .probe_multiply = probe_multiply,
    .probe_read = probe_read,
};
