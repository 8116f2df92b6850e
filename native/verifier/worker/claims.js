// What a result should show beside a true receipt, as intattn/runtime/audit/claims.py.
//
// A receipt does not hold all of its request: not the tools that were offered, nor how many likeliest tokens were asked
// for. Those are taken from what is shown, and where that leaves a choice, any will do.

const FULL_DIGEST_TAG = 8; // digits
const CALL_ID_DIGITS = 9;
const PLAIN_KEYWORDS = ["type", "title", "description", "required", "items", "anyOf", "additionalProperties"];

// Returns the paths that are not checked. `position` is a choice's among those of its answer.
function checkClaims(engine, shown, proof, position) {
  const { chatTemplate } = engine.spelling;
  const ownForm = callFormOf(chatTemplate);
  const best = closestComparison(engine, shown, proof, position, [ownForm, CALL_FORMS.tagged]);
  if (!best.differences.length) return best.notChecked;
  // A model's template for tools may be among its amendments, which the export digest leaves out.
  const allForms = Object.values(CALL_FORMS);
  if (shown.tools.size && !closestComparison(engine, shown, proof, position, allForms).differences.length)
    throw unchecked(
      "The reply is the model's, but this page cannot tell if it holds these tool calls; intattn verify can.",
    );
  throw best.refusal();
}

function closestComparison(engine, shown, { receipt, rows, promptRows }, position, forms) {
  const digest = receipt.chain.at(-1);
  let best;
  const idOf = (stem) => (index) => engine.hash("blake3", `${stem} ${index}`).slice(0, CALL_ID_DIGITS);
  for (const { layout, isStreamed, scoresThought } of tellingsOf(engine, shown, receipt, forms)) {
    const parts = partsOf(receipt.text, layout);
    const calls = parts.calls.map((call, index) => ({ ...call, id: idOf(digest)(index) }));
    const told = toldOf({ ...parts, calls }, isStreamed && idOf([receipt.settings.seed, ...receipt.prompt].join(" ")));
    for (const top of topsOf(shown)) {
      const likeliest = (all) => all.map((row) => ({ ...row, others: row.others.slice(0, top) }));
      const reply = { ...receipt, ...parts, calls, digest, rows: likeliest(rows), promptRows: likeliest(promptRows) };
      Object.assign(reply, { told, isStreamed });
      reply.answerRows = answerRowsOf(reply.rows, scoresThought ? null : layout.thinking);
      const { fields, events } = expectedOf(engine, shown, reply);
      if (position !== null && isSame(shown.holder.index, position)) fields.index = position; // else some were left out
      const comparison = new Comparison()
        .add(shown.holder, fields, position === null ? "" : "choices")
        .add(shown.events, events, "events");
      if (!comparison.differences.length) return comparison;
      if (!best || comparison.differences.length < best.differences.length) best = comparison;
    }
  }
  return best;
}

// The same for what is around the choices. `usage` is null where some of them are not confirmed.
function checkEnvelope(engine, envelope, shown, usage) {
  const object =
    "delta" in shown.holder ? "chat.completion.chunk" : shown.isChat ? "chat.completion" : "text_completion";
  const comparison = new Comparison().add(envelope, {
    object,
    ...modelFields(engine, envelope),
    ...(usage && { usage }),
  });
  if (comparison.differences.length) throw comparison.refusal();
  return comparison.notChecked;
}

// The receipt's fields that its chain leaves out.
function unprovenFields({ model, masks, reading }) {
  const fields = {
    "model.name": model.name,
    "model.revision": model.revision,
    "model.adapter": model.adapter,
    "masks.library": masks,
    reading,
  };
  return Object.keys(keepFields(fields, isGiven)).map((path) => `receipt.${path}`);
}

// The ways in which a reply may have been written out.
function* tellingsOf({ spelling }, shown, receipt, forms) {
  if (!shown.hasParts) return yield { layout: {} };
  for (const thinking of thinkingsOf(spelling, receipt))
    for (const calling of callingsOf(shown, receipt, forms))
      for (const isStreamed of shown.tools.size && shown.isServedChat ? [false, true] : [false])
        for (const scoresThought of shown.hasLogprobs ? [false, true] : [false])
          yield { layout: { thinking, calling }, isStreamed, scoresThought };
}

function thinkingsOf(spelling, { prompt, settings }) {
  if (settings.think_end) return [thinkingOf(settings)];
  const [form, text] = [thinkingFormOf(spelling), spelling.pieces(prompt).join("")];
  if (!form || text.lastIndexOf(form.start) <= text.lastIndexOf(form.end)) return [form];
  // The tag may be in an earlier message, and a receipt of before version 3 may have had no room to close it.
  const isSure = stripEnd(text).endsWith(form.start) && !CONSTRAINTS.some((name) => name in settings);
  return [{ ...form, start: "" }, ...(isSure ? [] : [form])];
}

// Tools are enforced by a grammar or not at all.
function callingsOf({ tools }, { settings }, forms) {
  if (!tools.size || "schema" in settings || "regex" in settings) return [null];
  const isHeld = "grammar" in settings;
  const ways = isHeld ? [{ bare: true }, {}, { alone: true }] : [{ bare: true }];
  return [...new Set(forms)].flatMap((form) => ways.map((way) => ({ form, tools, isHeld, ...way })));
}

// A table's row also holds the chosen token, and only one of the tokens that read alike.
function topsOf({ width: shownWidth, isCompletion }) {
  const width = Math.min(shownWidth, LIMITS.MAX_TOP_LOGPROBS);
  return isCompletion && width ? [...Array(LIMITS.MAX_TOP_LOGPROBS + 1).keys()].slice(width - 1) : [width];
}

function expectedOf(engine, shown, reply) {
  const { holder, isResponse, isCompletion, isChat, isMessage } = shown;
  const line = { ...lineFields(reply), ...(isGiven(holder.answer) && { answer: reply.answer }) };
  const isLine = !(shown.isServedChat || isCompletion);
  let fields = keepFields(line, (_, name) => isGiven(holder[name]) || (isLine && PARTS.includes(name)));
  let events = [];
  if (isResponse) {
    const response = expectedResponse(engine, shown, reply);
    [fields, events] = [{ ...without(fields, "text"), ...response.fields }, response.events];
  }
  if (isCompletion) Object.assign(fields, choiceEnding(reply), expectedCompletion(engine, shown, reply));
  if (isChat) fields = { ...without(fields, "finish_reason"), ...expectedChat(holder, reply) };
  if (isMessage) {
    const cached = holder.usage?.cache_read_input_tokens;
    const isCount = Number.isInteger(cached) && cached >= 0 && cached < reply.prompt.length;
    Object.assign(fields, modelFields(engine, holder), writeMessage(engine, reply, isCount ? cached : 0));
  }
  return { fields, events };
}

function expectedChat({ delta, finish_reason }, reply) {
  const [message, ending] = [chatMessage(reply), choiceEnding(reply)];
  const fields = { message, logprobs: { content: logprobEntries(reply.answerRows), refusal: null } };
  if (!isGiven(delta)) return { ...fields, ...ending };
  if (!isObject(delta) || Object.values(delta).some(isGiven)) {
    const calls = message.tool_calls.map((call, index) => ({ index, ...call }));
    return { ...fields, ...ending, delta: { ...message, tool_calls: calls } };
  }
  // Only the last chunk was kept, which does not show whether the reply held calls.
  const hasCalled = finish_reason === "tool_calls" && reply.finish_reason === "stop";
  return { ...fields, delta: {}, ...(!hasCalled && ending) };
}

// What a completion's text has before the reply, if that is the prompt.
function echoOf(text, reply, prompts) {
  const start = isText(text) && text.endsWith(reply.text) ? text.slice(0, text.length - reply.text.length) : "";
  if (!start || prompts.includes(start)) return start;
  const loosely = (spelled) => spelled.normalize("NFKC").toLowerCase().replace(/\s/g, "");
  if (!prompts.map(loosely).includes(loosely(start))) return "";
  const doubt =
    "The echo is spelled otherwise than the prompt. A tokenizer may read the two alike; intattn verify can tell.";
  throw unchecked(doubt, { difference: { claimed: start, given: prompts.at(-1) } });
}

function expectedCompletion({ spelling }, shown, reply) {
  const { text } = shown.holder;
  // The prompt as it was sent may lack the tokens that open any text, and a receipt holds only its tokens.
  const prompts = [0, spelling.opening.length].map((start) => spelling.pieces(reply.prompt.slice(start)).join(""));
  const isOpened = isSame(reply.prompt.slice(0, spelling.opening.length), spelling.opening);
  const echo = echoOf(text, reply, isOpened ? prompts : prompts.slice(0, 1));
  const fields = isGiven(text) ? { text: echo + reply.text } : {};
  if (!shown.hasLogprobs) return fields;

  const { rows, promptRows } = reply;
  const lengths = (promptRows.length || echo ? [echo] : prompts).map(characterCount);
  const first = shown.tableColumn("text_offset").slice(0, 1);
  const start = lengths.find((length) => isSame([length], first)) ?? lengths[0];
  const echoed = offsetsOf(promptRows, 0);
  const added = echoed.pop() - characterCount(echo); // by the tokenizer, before the text
  const dropsSpace = !reply.masks && isSame(reply.prompt, spelling.opening) && spelling.dropsOpeningSpace;
  const offsets = [
    ...echoed.map((offset) => Math.max(offset - added, 0)),
    ...offsetsOf(rows, start, dropsSpace).slice(0, -1),
  ];
  const table = logprobTable([...promptRows, ...rows], offsets);
  const isStartUnknown = !promptRows.length && !echo && first.length && !isSame(first, [start]);
  return { ...fields, logprobs: isStartUnknown ? without(table, "text_offset") : table };
}

function expectedResponse(engine, shown, reply) {
  const given = { ...modelFields(engine, shown.holder), ...echoedSettings(shown.holder, reply) };
  const { response, events: all } = writeResponse(engine, reply, given);
  // A user may keep only some kinds of event. One who keeps those that open an item has kept its deltas.
  const kinds = new Set(shown.events.map(({ type }) => type));
  const events = all.filter(
    (event) => kinds.has(event.type) || (kinds.has("response.output_item.added") && "delta" in event),
  );
  events.forEach((event, index) => {
    const sent = shown.events[index]?.logprobs; // tokens after the last text come in no delta
    if ("delta" in event && event.logprobs && Array.isArray(sent))
      event.logprobs = event.logprobs.slice(0, sent.length);
  });
  return { fields: response, events };
}

// An amended model's fingerprint is its full digest. That covers what the export digest does not, so it is only listed.
function modelFields(engine, { system_fingerprint: shown }) {
  if (engine.precision !== PLAIN_PRECISION) return { system_fingerprint: engine.digest }; // which covers amendments
  const tagOf = (start) => engine.hash("sha256", JSON.stringify([start, engine.digest])).slice(0, FULL_DIGEST_TAG);
  const mayBeFull =
    isText(shown) && shown.length === engine.digest.length && shown.endsWith(tagOf(shown.slice(0, -FULL_DIGEST_TAG)));
  return mayBeFull ? {} : { system_fingerprint: engine.digest };
}

// A null says that the request left the default.
function echoedSettings(response, { settings, prompt, tokens }) {
  const { temperature, top_p, max_tokens } = settings;
  const fields = { temperature, top_p, max_output_tokens: max_tokens };
  if (!isGiven(response.top_p) && isSame(top_p, 1)) fields.top_p = null;
  if (!isGiven(response.max_output_tokens) && max_tokens >= prompt.length + tokens.length)
    fields.max_output_tokens = null;
  const isEchoed = isObject(response.text) && !("grammar" in settings); // tools fold a schema into a grammar
  return isEchoed ? { ...fields, text: echoedFormat(response.text.format, settings.schema) } : fields;
}

function echoedFormat(shown, schema) {
  if (schema === undefined) return { format: { type: "text" } };
  if (!isGiven(shown?.type)) return new Exactly({ format: { type: "json_schema" } }); // which says that there was none
  const enforced = parsed(schema);
  if (shown.type === "json_object" && isSame(enforced, { type: "object" })) return { format: { type: "json_object" } };
  // A receipt names a schema as it was mended or loosened, so another one that may have been is only listed.
  const isPlain = isSame(shown.schema, enforced) || !mayBeRewritten(shown.schema);
  return { format: { type: "json_schema", ...(isPlain && { schema: new Exactly(enforced) }) } };
}

function mayBeRewritten(schema) {
  if (!isObject(schema)) return Array.isArray(schema) && schema.some(mayBeRewritten);
  return Object.entries(schema).some(([key, value]) => {
    if (key === "properties") return isObject(value) && Object.values(value).some(mayBeRewritten);
    if (key === "const" || key === "enum") return /\d{16}|\de/.test(written(value));
    return !PLAIN_KEYWORDS.includes(key) || mayBeRewritten(value);
  });
}
