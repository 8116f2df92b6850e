// What the page shows of a result besides its verdict. None of this decides one.

// Runs of "text", with each "control" token, each "token" that has no text and the "fault" apart.
function segmentsOf(spelling, tokens, pieces, { amended = true, faulty = null } = {}) {
  const segments = [];
  pieces.forEach((text, index) => {
    const token = tokens[index];
    let kind = spelling.controls.has(token) && text.trim() === spelling.controls.get(token).trim() ? "control" : "text";
    if (index < tokens.length && spelling.isSilent(token, amended)) [kind, text] = ["token", `token ${token}`];
    if (index === faulty) [kind, text] = ["fault", text || (index < tokens.length ? `token ${token}` : "…")];
    if (kind === "text" && segments.at(-1)?.kind === kind) segments.at(-1).text += text;
    else if (text) segments.push({ kind, text });
  });
  return segments.flatMap((segment) => (segment.kind === "text" ? withLookalikes(spelling, segment.text) : [segment]));
}

// Text that spells a control token is only text to the model, but a reader might take it for a turn.
function withLookalikes(spelling, text) {
  const parts = text.split(spelling.controlPattern);
  return parts.map((text, index) => ({ kind: index % 2 ? "lookalike" : "text", text })).filter(({ text }) => text);
}

// As the tokens spell it, up to any stop string.
function replySegments(spelling, receipt, faulty) {
  const tokens = faulty === receipt.tokens.length - 1 ? receipt.tokens : spokenTokens(receipt);
  const [pieces, amended] = [spelling.replyPieces(receipt, tokens), Boolean(receipt.reading?.amended)];
  if (faulty !== null)
    return segmentsOf(spelling, tokens, pieces, { amended, faulty: Math.min(faulty, tokens.length) });
  const text = cutAtStop(spelling.read(receipt, tokens).whole, receipt.settings);
  if (!pieces.join("").startsWith(text)) return withLookalikes(spelling, text); // version 1 gives up more broken bytes
  let start = 0;
  return segmentsOf(
    spelling,
    tokens,
    pieces.map((piece) => text.slice(start, (start += piece.length))),
    { amended },
  );
}

// The settings that force, push or cut a reply, each as a name and a text. The usual ways of sampling do not.
function steeringOf(spelling, settings) {
  const named = (token) =>
    spelling.isSilent(token, true)
      ? `token ${token}`
      : written(spelling.pieces([token], { opensText: false }).join(""));
  const isSet = (name) => name in settings && !isSame(settings[name], SETTING_RULES[name].default);
  const asWritten = (names) =>
    names.filter(isSet).map((name) => [name, isText(settings[name]) ? settings[name] : written(settings[name])]);
  const biases = (settings.logit_bias ?? []).map(([token, nats]) => `${named(token)} ${nats > 0 ? "+" : ""}${nats}`);
  const stops = settings.stop_tokens.filter((token) => spelling.hasText && !spelling.controls.has(token)).map(named);
  const pushes = Object.keys(SETTING_RULES).filter((name) => name.endsWith("_penalty"));
  const texts = asWritten([...CONSTRAINTS, "stop", ...pushes, ...(settings.temperature > 1 ? ["temperature"] : [])]);
  return [
    ...texts,
    ...[
      ["logit_bias", biases.join(", ")],
      ["stop_tokens", stops.join(", ")],
    ].filter(([, text]) => text),
  ];
}

function receiptFacts({ model, settings, context, chain, finish_reason }) {
  const listed = Object.entries({ ...without(settings, ...CONSTRAINTS, "logit_bias"), ...(context && { context }) });
  return {
    modelName: model.name,
    precision: model.precision,
    digest: chain.at(-1),
    settings: listed.map(([name, value]) => `${name} ${written(value)}`).join(", "),
    isCutShort: finish_reason === "length",
  };
}

function spelledFacts(spelling, receipt, faulty) {
  return {
    prompt: segmentsOf(spelling, receipt.prompt, spelling.pieces(receipt.prompt)),
    reply: replySegments(spelling, receipt, faulty),
    steering: steeringOf(spelling, receipt.settings),
  };
}
