// Log-probabilities from a row of logits, in integers, as docs/generation.md specifies them.

const LOGIT_UNITS = 2 ** 16; // in a nat

// That many tokens, by falling logit and then by rising id.
function likeliest(logits, count) {
  const best = [];
  for (let token = 0; count && token < logits.length; token++) {
    if (best.length === count && logits[token] <= logits[best.at(-1)]) continue;
    best.splice(best.findLastIndex((other) => logits[other] >= logits[token]) + 1, 0, token);
    best.length = Math.min(best.length, count);
  }
  return best;
}

const unscored = (engine, token) => ({ token, bytes: [...engine.tokenBytes(token)], logprob: null, others: [] });

// A token with its `bytes` and its `logprob`, and the same for the `top` likeliest `others`.
function scoredRow(engine, address, token, top) {
  const total = Number(engine.c.log_total(address));
  const logits = new Int32Array(engine.c.memory.buffer, address, engine.vocab);
  const scored = (one) => ({
    token: one,
    bytes: [...engine.tokenBytes(one)],
    logprob: (logits[one] - total) / LOGIT_UNITS,
  });
  return { ...scored(token), others: likeliest(logits, top).map(scored) };
}
