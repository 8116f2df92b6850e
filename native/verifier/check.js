// Checking a receipt by one prefill, as docs/receipts.md describes it.

const TOKENS_A_PASS = 32;

// What each token adds to a text, and then what an unfinished character leaves.
function spell(engine, tokens, opensText) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const bytes = tokens.map((token, index) => engine.tokenBytes(token, opensText && index === 0));
  return [...bytes.map((part) => decoder.decode(part, { stream: true })), decoder.decode()];
}

// Before any of it is checked. A stop token is not part of the text.
function spellReceipt(engine, { prompt, tokens, settings, reading, masks }) {
  const unknown = tokens.findIndex((token) => token >= engine.vocab);
  if (unknown >= 0) throw invalid(`Output token ${unknown} is ${tokens[unknown]}, which the model lacks.`, unknown);
  const spoken = settings.stop_tokens.includes(tokens.at(-1)) ? tokens.slice(0, -1) : tokens;
  const continues = reading && (masks || (reading.continues && prompt.length > 1)); // one token is mostly a bare BOS
  return { prompt: spell(engine, prompt, true).join(""), reply: spell(engine, spoken, !continues) };
}

function checkModel(engine, { model: { digest, weights = "int8" } }) {
  if (weights !== engine.weights)
    throw invalid(`The receipt is for another model: it names ${weights} weights, but the file has ${engine.weights}.`);
  if (digest !== engine.digest) throw invalid(`The receipt is for another model, whose digest is ${digest}.`);
}

async function checkTokens(engine, receipt, progress) {
  const { prompt, tokens, chain } = receipt;
  const ids = engine.startReply(receipt);
  if (engine.link !== chain[0])
    throw invalid("The receipt's prompt, context, settings or seed are not those that its chain starts from.");
  const maskBytes = Math.ceil(engine.vocab / 8);
  const masks = receipt.masks && (await unpackMasks(receipt.masks, tokens.length, maskBytes));
  const [rows, mask] = [4 * TOKENS_A_PASS * engine.vocab, maskBytes].map((size) => engine.reserve(size));

  function checkToken(index, logits) {
    const differs = (how) => invalid(`Output token ${index} differs${how}.`, index);
    if (engine.ending) throw differs(": the request ends before it");
    const token = engine.c.choose(logits, masks ? engine.put(masks[index], mask) : 0);
    engine.check(Math.max(-token, 0), `Output token ${index} cannot be chosen`, index);
    if (token !== tokens[index]) throw differs(`: the receipt has ${tokens[index]}, and the model gives ${token}`);
    if (engine.link !== chain[index + 1]) throw differs(" in its digest: the logits or the mask are not the model's");
  }

  const first = prompt.length - 1; // its logits lead to the first output token
  const end = tokens.length && first + tokens.length;
  for (let at = 0, count; at < end; at += count) {
    progress(at, end);
    count = Math.min(TOKENS_A_PASS, (at < first ? first : end) - at);
    engine.check(engine.c.feed(ids + 4 * at, count, at < first ? 0 : rows), "The model cannot run the receipt");
    for (let row = 0; at >= first && row < count; row++) checkToken(at - first + row, rows + 4 * row * engine.vocab);
  }
}

// The index of the piece that completes a stop string, or -1.
function findStop(pieces, stops) {
  const longest = Math.max(0, ...stops.map((stop) => stop.length));
  let tail = "";
  return pieces.findIndex((piece) => {
    tail = tail.slice(Math.max(tail.length - longest, 0)) + piece;
    return stops.some((stop) => tail.includes(stop));
  });
}

// The page has each token's bytes, but no tokenizer. Where one's own rules might explain a difference, it says so.
function checkEnd(engine, receipt, pieces) {
  const { prompt, tokens, reading, settings } = receipt;
  const whole = pieces.join("");
  const starts = settings.stop.map((stop) => whole.indexOf(stop)).filter((start) => start >= 0);
  const text = whole.slice(0, Math.min(whole.length, ...starts));
  const hasOwnRules = whole.includes("\ufffd") || (engine.isAmended && !reading?.amended);
  const refusal = (isInDoubt, message, index) =>
    isInDoubt || hasOwnRules
      ? unchecked(`${message} The tokenizer's rules may explain that; intattn verify can tell.`, index)
      : invalid(message, index);

  const stop = findStop(pieces.slice(0, -1), settings.stop);
  if (stop >= 0 && stop < tokens.length - 1) {
    // Version 1 looks for no stop string after a byte token, or within a character.
    const mayBePassedOver = (token) => {
      const bytes = engine.tokenBytes(token, false);
      return bytes.length <= 1 || bytes.at(-1) > 127;
    };
    const isInDoubt = !reading && tokens.slice(stop, -1).every(mayBePassedOver);
    throw refusal(isInDoubt, `Output token ${stop + 1} comes after a stop string.`, stop + 1);
  }
  const ending = stop >= 0 ? "stop" : engine.ending;
  if (!ending) {
    const message = `Output token ${tokens.length} is missing: the request goes on past the receipt.`;
    throw settings.stop.length ? refusal(false, message, tokens.length) : invalid(message, tokens.length);
  }
  const ownLimit = Math.min(settings.max_tokens, engine.context - prompt.length);
  const isCutShort = ending === "length" && tokens.length < ownLimit;
  if (receipt.context && !(prompt.length >= engine.context || tokens.length > ownLimit || isCutShort))
    throw invalid("The receipt names a context that does not decide its result.");
  if (receipt.text !== text) {
    const opensOtherwise = tokens.length && String(engine.tokenBytes(tokens[0], 0)) !== String(engine.tokenBytes(tokens[0], 1));
    const isInDoubt = opensOtherwise && receipt.text.trimStart() === text.trimStart();
    throw refusal(isInDoubt, "The receipt's text is not what its tokens spell.");
  }
  if (receipt.finish_reason !== (starts.length ? "stop" : ending))
    throw invalid("The receipt's finish_reason is not what its tokens give.");
}

async function checkReceipt(engine, receipt, pieces, progress) {
  await checkTokens(engine, receipt, progress);
  checkEnd(engine, receipt, pieces);
  if (receipt.masks)
    throw unchecked(
      "The tokens and the text are true under the masks that the receipt carries. This page cannot check that those " +
        "are the masks of its schema, regex or grammar; intattn verify can.",
    );
}
