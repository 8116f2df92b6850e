// Checking a receipt by one prefill, as docs/receipts.md describes it.

const TOKENS_A_PASS = 32;

function checkModel(engine, { model: { name, digest, weights = PLAIN_WEIGHTS, precision = PLAIN_PRECISION } }) {
  const remedy = `It says that it is from “${name.slice(0, 200)}”: to check that, choose an export of that model.`;
  if (weights !== engine.weights)
    throw invalid(`The receipt is for another model: it names ${weights} weights, but the file has ${engine.weights}.`);
  if (precision !== engine.precision)
    throw invalid(
      `The receipt is for another model: it names the precision ${precision}, but the file has ${engine.precision}. ` +
        `“intattn export FILE --model MODEL --precision ${precision}” writes a file at that precision.`,
    );
  if (digest !== engine.digest) throw invalid(`The receipt is for another model than this file. ${remedy}`);
}

function checkIds(engine, { prompt, tokens, settings, masks }) {
  if (!engine.spelling.hasText && (masks || settings.stop.length))
    throw invalid("The receipt has stop strings or a constraint, but the model has no tokenizer.");
  const isUnknown = (token) => token < 0 || token >= engine.vocab;
  if (prompt.some(isUnknown)) throw invalid("The prompt has a token that the model lacks.");
  const index = tokens.findIndex(isUnknown);
  if (index >= 0) throw invalid(`Output token ${index} is ${tokens[index]}, which the model lacks.`, { index });
}

// A stop token is not part of the text.
const spokenTokens = ({ tokens, settings }) =>
  settings.stop_tokens.includes(tokens.at(-1)) ? tokens.slice(0, -1) : tokens;

function otherToken(engine, receipt, index, token) {
  const upTo = (last) => engine.spelling.replyPieces(receipt, [...receipt.tokens.slice(0, index), last]);
  const [claimed, given] = [receipt.tokens[index], token].map((last) => upTo(last).join(""));
  const ids = `the receipt has ${receipt.tokens[index]}, and the model gives ${token}`;
  const message = `Output token ${index} differs: ${ids}.`;
  return invalid(message, { index, difference: claimed === given ? null : { claimed, given } });
}

// Returns the `rows` and `promptRows` of log-probabilities, where the result shows any.
async function checkTokens(engine, receipt, shown, progress) {
  const { prompt, tokens, chain } = receipt;
  const ids = engine.startReply(receipt);
  if (engine.link !== chain[0])
    throw invalid("The receipt's prompt, context, settings or seed are not those that its chain starts from.");
  const maskBytes = Math.ceil(engine.vocab / 8);
  const masks = receipt.masks && (await unpackMasks(receipt.masks, tokens.length, maskBytes));
  const [logitRows, mask] = [4 * TOKENS_A_PASS * engine.vocab, maskBytes].map((size) => engine.reserve(size));
  const top = shown.width && LIMITS.MAX_TOP_LOGPROBS;
  const [rows, promptRows] = [[], shown.scoresPrompt(receipt) ? [unscored(engine, prompt[0])] : []];

  function checkToken(index, logits) {
    const differs = (how) => invalid(`Output token ${index} differs${how}.`, { index });
    if (engine.ending) throw differs(": the request ends before it");
    const token = engine.c.choose(logits, masks ? engine.put(masks[index], mask) : 0);
    engine.check(Math.max(-token, 0), `Output token ${index} cannot be chosen`, { index });
    if (token !== tokens[index]) throw otherToken(engine, receipt, index, token);
    if (engine.link !== chain[index + 1]) throw differs(" in its digest: the logits or the mask are not the model's");
    if (shown.hasLogprobs) rows.push(scoredRow(engine, logits, token, top));
  }

  const first = prompt.length - 1; // its logits lead to the first output token
  const firstRead = promptRows.length ? 0 : first;
  const end = tokens.length || promptRows.length ? first + tokens.length : 0;
  for (let at = engine.keepStart(ids, firstRead, end), count; at < end; at += count) {
    progress(at / end);
    count = Math.min(TOKENS_A_PASS, (at < firstRead ? firstRead : end) - at);
    engine.check(
      engine.c.feed(ids + 4 * at, count, at < firstRead ? 0 : logitRows),
      "The model cannot run the receipt",
    );
    for (let place = at; at >= firstRead && place < at + count; place++) {
      const logits = logitRows + 4 * (place - at) * engine.vocab;
      if (place < first) promptRows.push(scoredRow(engine, logits, prompt[place + 1], top));
      else checkToken(place - first, logits);
    }
  }
  return { rows, promptRows };
}

// The index of the piece that completes a stop string of the answer, or -1.
function findStop(pieces, settings) {
  const stopsAfter = (count) => {
    const text = pieces.slice(0, count).join("");
    const isUndecided = settings.think_start?.startsWith(stripStart(text));
    return !isUndecided && cutAtStop(text, settings) !== text;
  };
  if (!settings.stop.length || !stopsAfter(pieces.length)) return -1;
  let [low, high] = [0, pieces.length];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    [low, high] = stopsAfter(middle) ? [low, middle] : [middle, high];
  }
  return low;
}

// Stop strings count after any thought, and before the calls that `call_start` opens.
function cutAtStop(text, settings) {
  const { rest } = splitThinking(text, thinkingOf(settings));
  const first = Math.min(...settings.stop.map((stop) => rest.indexOf(stop)).filter((start) => start >= 0));
  const opening = settings.call_start;
  const isBare = opening && stripStart(rest).startsWith("{");
  const calls = isBare ? rest.indexOf("{") : opening && opening !== "{" ? rest.indexOf(opening) : -1;
  return calls >= 0 && calls <= first ? text : text.slice(0, text.length - rest.length + first);
}

function checkEnd(engine, receipt) {
  const { prompt, tokens, settings } = receipt;
  const { whole, searched } = engine.spelling.read(receipt, spokenTokens(receipt));
  const text = cutAtStop(whole, settings);
  const doubt =
    "This page does not know the rules of the model's tokenizer, which may explain that; intattn verify does.";
  const untrueText = (message, details) =>
    engine.spelling.isExact ? invalid(message, details) : unchecked(`${message} ${doubt}`, details);

  const stop = findStop(searched, settings);
  if (stop >= 0 && stop < tokens.length - 1)
    throw untrueText(`Output token ${stop + 1} comes after a stop string.`, { index: stop + 1 });
  const ending = stop >= 0 ? "stop" : engine.ending;
  if (!ending) {
    const message = `Output token ${tokens.length} is missing: the request goes on past the receipt.`;
    throw (settings.stop.length ? untrueText : invalid)(message, { index: tokens.length });
  }
  const ownLimit = Math.min(settings.max_tokens, engine.context - prompt.length);
  const isCutShort = ending === "length" && tokens.length < ownLimit;
  if (receipt.context && !(prompt.length >= engine.context || tokens.length > ownLimit || isCutShort))
    throw invalid("The receipt names a context that does not decide its result.");
  if (settings.think_end && !receipt.masks && text === cutAtStop(whole, without(settings, "think_end")))
    throw invalid("The receipt names a tag that does not decide its result.");
  if (receipt.text !== text)
    throw untrueText("The receipt's text is not what its tokens spell.", {
      difference: { claimed: receipt.text, given: text },
    });
  const reason = text === whole ? ending : "stop";
  if (receipt.finish_reason !== reason) {
    const difference = { claimed: receipt.finish_reason, given: reason };
    throw invalid("The receipt's finish_reason is not what its tokens give.", { difference });
  }
}

function checkMasks({ masks }) {
  if (masks)
    throw unchecked(
      "A schema, regex, grammar or thinking budget limited which tokens the model could choose. The reply is " +
        "the model's under the limits that the receipt lists, but this page cannot check " +
        "that they follow from that rule; intattn verify can.",
    );
}
