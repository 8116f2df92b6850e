// The results that a reply would be written as, as intattn/runtime/results/. Random ids are left out.
//
// `reply` has the receipt's `prompt`, `tokens`, `text`, `finish_reason` and `digest`; its `reasoning`, `answer` and
// `calls`; `rows`, each a `token` with its `bytes`, its `logprob` and the likeliest `others`, and the `answerRows` of
// them; and `told`, its texts and calls in the order in which they were sent.

const characterCount = (text) => [...text].length;

// As OpenAI writes it, so that two parts of characters never look alike.
function tokenText(bytes) {
  return strictly(bytes) ?? `bytes:${bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("")}`;
}

function logprobEntries(rows) {
  const entry = ({ bytes, logprob }) => ({ token: tokenText(bytes), logprob, bytes });
  return rows.map((row) => ({ ...entry(row), top_logprobs: row.others.map(entry) }));
}

// Where each token starts in the characters of their joined bytes, and then where the last ends.
function offsetsOf(all, start, dropsSpace = false) {
  const decoder = newDecoder();
  const rows = all.map((row, index) => (dropsSpace && !index ? { bytes: withoutSpace(row.bytes) } : row));
  return [
    start,
    ...rows.map(({ bytes }) => (start += characterCount(decoder.decode(Uint8Array.from(bytes), { stream: true })))),
  ];
}

// Of two tokens that read alike, a row has the likelier.
function logprobTable(rows, offsets) {
  const top = (row) =>
    Object.fromEntries([...row.others, row].map((one) => [tokenText(one.bytes), one.logprob]).reverse());
  return {
    tokens: rows.map((row) => tokenText(row.bytes)),
    token_logprobs: rows.map((row) => row.logprob),
    top_logprobs: rows.map((row) => new Exactly(row.logprob === null ? null : top(row))),
    text_offset: offsets,
  };
}

const lateCalls = ({ calls }) =>
  calls.map(({ id, name, arguments: given }) => ({ kind: "call", id, name, text: written(given), isWhole: true }));

// With `earlyId`, calls keep their place. Without, they come after all text.
function toldOf(reply, earlyId) {
  const told = [];
  if (!earlyId) {
    const texts = ["reasoning", "answer"].map((kind) => ({ kind, text: reply[kind] }));
    return [...texts.filter(({ text }) => text), ...lateCalls(reply)];
  }
  let count = 0;
  for (const [kind, text] of reply.pieces) {
    if (kind === "arguments") told.at(-1).text = text;
    else if (kind === "call_end") told.at(-1).isWhole = true;
    else told.push(kind === "call" ? { kind, id: earlyId(count++), name: text } : { kind, text });
  }
  return told;
}

function toolCalls(told) {
  const call = ({ id, name, text }) => ({ id, type: "function", function: { name, arguments: new Arguments(text) } });
  return told.filter(({ kind }) => kind === "call").map(call);
}

// Those from the answer's first token on.
function answerRowsOf(rows, thinking) {
  const spelled = rows.map(({ bytes }) => String.fromCharCode(...bytes.map((byte) => (byte < 128 ? byte : 0xfffd))));
  let rest = splitThinking(spelled.join(""), thinking).rest.length;
  if (rest === spelled.join("").length) return rows;
  let first = rows.length;
  while (rest > 0) rest -= spelled[--first].length;
  return rows.slice(first);
}

// What `generate --json` prints, with null for what it leaves out.
function lineFields(reply) {
  const { text, tokens, finish_reason, digest, prompt, rows, reasoning, answer } = reply;
  return {
    ...{
      text,
      tokens,
      finish_reason,
      digest,
      prompt_tokens: prompt.length,
      reasoning,
      tool_calls: toolCalls(lateCalls(reply)),
    },
    answer: answer === text ? null : answer,
    logprobs: rows.map((row) => row.logprob),
    top_logprobs: rows[0]?.others.length ? rows.map((row) => row.others) : null,
  };
}

function choiceEnding({ calls, finish_reason, digest }) {
  return { finish_reason: calls.length && finish_reason === "stop" ? "tool_calls" : finish_reason, digest };
}

function chatMessage(reply) {
  return {
    role: "assistant",
    content: reply.answer,
    refusal: null,
    reasoning_content: reply.reasoning,
    tool_calls: toolCalls(reply.told),
  };
}

// Each prompt's choices count their seeds up from the same one, and the prompt counts once.
function choicesUsage(receipts) {
  const n = receipts.findIndex(({ settings }, index) => index && settings.seed === receipts[0].settings.seed);
  const firsts = receipts.filter((_, index) => (n < 0 ? !index : index % n === 0));
  const read = firsts.reduce((sum, { prompt }) => sum + prompt.length, 0);
  const wrote = receipts.reduce((sum, { tokens }) => sum + tokens.length, 0);
  return { prompt_tokens: read, completion_tokens: wrote, total_tokens: read + wrote };
}

// Those up to the end of the thinking's closing tag.
function thinkingTokens(engine, { reasoning, tokens }) {
  const form = thinkingFormOf(engine.spelling);
  if (reasoning === null || !form) return 0;
  const spelled = tokens.map((token) => String.fromCharCode(...engine.tokenBytes(token)));
  const tag = spelled.join("").indexOf(form.end);
  const end = tag < 0 ? spelled.join("").length : tag + form.end.length;
  let start = 0;
  return spelled.filter(({ length }) => (start += length) - length < end).length;
}

// An answer of /v1/responses, and the events that build it. `given` holds the fields that do not follow from the reply.
function writeResponse(engine, reply, given) {
  const { answer, calls, told, prompt, tokens, digest } = reply;
  const status = reply.finish_reason === "stop" ? "completed" : "incomplete";
  const begun = {
    ...given,
    object: "response",
    status: "in_progress",
    error: null,
    store: false,
    incomplete_details: null,
    output: [],
    usage: null,
  };
  const [events, output] = [[], []];
  const send = (kind, fields) => events.push({ type: `response.${kind}`, ...fields });

  function addItem(empty, whole, sendContent) {
    const place = { output_index: output.length };
    send("output_item.added", { ...place, item: { ...empty, status: "in_progress" } });
    sendContent(place);
    output.push({ ...empty, ...whole });
    send("output_item.done", { ...place, item: output.at(-1) });
  }

  function addText(item, type, text, itsStatus, logprobs) {
    const scored = logprobs && { logprobs };
    const part = { type, text, ...(logprobs && { annotations: [], logprobs }) };
    addItem({ ...item, content: [] }, { status: itsStatus, content: [part] }, (itemPlace) => {
      const place = { ...itemPlace, content_index: 0 };
      send("content_part.added", { ...place, part: { ...part, text: "", ...(logprobs && { logprobs: [] }) } });
      send(`${type}.delta`, { ...place, delta: text, ...scored });
      send(`${type}.done`, { ...place, text, ...scored });
      send("content_part.done", { ...place, part });
    });
  }

  for (const kind of ["created", "in_progress"]) send(kind, { response: begun });
  // An item that another follows is complete, unless it was closed only by the reply's end.
  const last = told.findLast(({ kind }) => reply.isStreamed || kind !== "call");
  const message = [{ type: "message", role: "assistant" }, "output_text"];
  for (const part of told) {
    const { kind, text, id, name } = part;
    const itsStatus = part === last ? status : "completed";
    if (kind === "reasoning") addText({ type: "reasoning", summary: [] }, "reasoning_text", text, itsStatus);
    else if (kind === "answer") addText(...message, text, itsStatus, logprobEntries(reply.answerRows));
    else {
      const whole = new Arguments(text);
      addItem(
        { type: "function_call", call_id: id, name, arguments: new Exactly("") },
        { arguments: whole, status: part.isWhole ? "completed" : "incomplete" },
        (place) => {
          send("function_call_arguments.delta", { ...place, delta: reply.isStreamed ? text : whole });
          send("function_call_arguments.done", { ...place, name, arguments: whole });
        },
      );
    }
  }
  if (!answer && !calls.length) addText(...message, "", status, logprobEntries(reply.answerRows));
  send(status, {});

  const usage = {
    input_tokens: prompt.length,
    output_tokens: tokens.length,
    output_tokens_details: { reasoning_tokens: thinkingTokens(engine, reply) },
    total_tokens: prompt.length + tokens.length,
  };
  const incomplete_details = status === "incomplete" ? { reason: "max_output_tokens" } : null;
  return { response: { ...begun, status, incomplete_details, output, usage, digest }, events };
}

// An answer of /v1/messages. `cached` is the part of its prompt that it says was cached.
function writeMessage(engine, reply, cached) {
  const { told, calls, prompt, tokens, settings, text } = reply;
  const blocks = {
    reasoning: (part) => ({ type: "thinking", thinking: part.text, signature: "" }),
    answer: (part) => ({ type: "text", text: part.text }),
    call: (part) => ({ type: "tool_use", id: part.id, name: part.name, input: new Arguments(part.text) }),
  };
  const spelled = newDecoder().decode(Uint8Array.from(tokens.flatMap((token) => [...engine.tokenBytes(token)])));
  const rests = [spelled, spelled.replace(/^ /, "")].filter((one) => one.startsWith(text));
  const [stop = null] = rests.flatMap((rest) => settings.stop.filter((one) => rest.startsWith(one, text.length)));
  const cut = tokens.length < settings.max_tokens ? "model_context_window_exceeded" : "max_tokens";
  const ended = calls.length ? "tool_use" : stop ? "stop_sequence" : "end_turn";
  const stop_reason = reply.finish_reason === "stop" ? ended : cut;
  return {
    ...{ type: "message", role: "assistant", content: told.map((part) => blocks[part.kind](part)) },
    ...{ stop_reason, stop_sequence: stop_reason === "stop_sequence" ? stop : null },
    usage: { input_tokens: prompt.length - cached, cache_creation_input_tokens: 0, output_tokens: tokens.length },
  };
}
