// What a result should show beside a true receipt, as intattn/runtime/audit/claims.py.
//
// A receipt does not hold all of its request: not the tools that were offered, nor how many likeliest tokens were asked
// for. Those are taken from what is shown, and where that leaves a choice, any will do.

const FULL_DIGEST_TAG = 8; // digits
const CALL_ID_DIGITS = 9;

// Returns the paths that are not checked. `position` is a choice's among those of its answer.
function checkClaims(engine, shown, proof, position) {
  const { chatTemplate } = engine.spelling;
  const ownForm = callFormOf(chatTemplate);
  const best = closestComparison(engine, shown, proof, position, ownForm);
  if (!best.differences.length) return best.notChecked;
  // A model's template for tools may be among its amendments, which the export digest leaves out.
  const otherForms = shown.callNames.size ? Object.keys(CALL_FORMS).filter((form) => form !== ownForm) : [];
  if (otherForms.some((form) => !closestComparison(engine, shown, proof, position, form).differences.length))
    throw unchecked(
      "The reply is the model's, but this page cannot tell if it holds these tool calls; intattn verify can.",
    );
  throw best.refusal();
}

function closestComparison(engine, shown, { receipt, rows, promptRows }, position, form) {
  const digest = receipt.chain.at(-1);
  let best;
  for (const layout of layoutsOf(engine, shown, receipt, form)) {
    const parts = partsOf(receipt.text, layout);
    const calls = parts.calls.map((call, index) => ({
      ...call,
      id: engine.hash("blake3", `${digest} ${index}`).slice(0, CALL_ID_DIGITS),
    }));
    for (const top of topsOf(shown)) {
      const likeliest = (all) => all.map((row) => ({ ...row, others: row.others.slice(0, top) }));
      const reply = { ...receipt, ...parts, calls, digest, rows: likeliest(rows), promptRows: likeliest(promptRows) };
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

function layoutsOf({ spelling }, shown, { prompt, settings }, form) {
  if (!shown.hasParts) return [{}];
  const constraints = CONSTRAINTS.filter((name) => name in settings);
  const mayThink = spelling.chatTemplate.includes(END_THINK) || spelling.hasToken(END_THINK);
  const isOpened = mayThink && stripEnd(spelling.pieces(prompt.slice(-16)).join("")).endsWith(THINK);
  // A constraint may leave no room to close the thinking.
  const thinking = isOpened && constraints.length ? [true, false] : [isOpened];
  const layouts = thinking.map((isThinking) => ({ mayThink, isThinking }));
  // Tools are enforced by a grammar or not at all.
  if (!shown.callNames.size || constraints.some((name) => name !== "grammar")) return layouts;
  return layouts.flatMap((layout) =>
    [false, true].map((bareCalls) => ({ ...layout, form, names: shown.callNames, bareCalls })),
  );
}

// A table's row also holds the chosen token, and only one of the tokens that read alike.
function topsOf({ width: shownWidth, isCompletion }) {
  const width = Math.min(shownWidth, LIMITS.MAX_TOP_LOGPROBS);
  return isCompletion && width ? [...Array(LIMITS.MAX_TOP_LOGPROBS + 1).keys()].slice(width - 1) : [width];
}

function expectedOf(engine, shown, reply) {
  const { holder, isResponse, isCompletion, isChat } = shown;
  const line = { ...lineFields(reply), ...(isGiven(holder.answer) && { answer: reply.answer }) };
  const isLine = !(isChat || isResponse || isCompletion);
  let fields = keepFields(line, (_, name) => isGiven(holder[name]) || (isLine && PARTS.includes(name)));
  let events = [];
  if (isResponse) {
    const response = expectedResponse(engine, shown, reply);
    [fields, events] = [{ ...without(fields, "text"), ...response.fields }, response.events];
  }
  if (isCompletion) Object.assign(fields, choiceEnding(reply), expectedCompletion(engine, shown, reply));
  if (isChat) fields = { ...without(fields, "finish_reason"), ...expectedChat(holder, reply) };
  return { fields, events };
}

function expectedChat({ delta, finish_reason }, reply) {
  const [message, ending] = [chatMessage(reply), choiceEnding(reply)];
  const fields = { message, logprobs: { content: logprobEntries(reply.rows), refusal: null } };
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
  const offsets = [...echoed.map((offset) => Math.max(offset - added, 0)), ...offsetsOf(rows, start).slice(0, -1)];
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
  // A receipt names a schema with its bounds made exact, so one that has bounds is only listed.
  const hasBounds = /"(minimum|maximum|exclusiveMinimum|exclusiveMaximum)"/.test(written(shown.schema));
  return { format: { type: "json_schema", ...(!hasBounds && { schema: new Exactly(enforced) }) } };
}
