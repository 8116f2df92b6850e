// The results that a reply would be written as, as intattn/runtime/results/. Random ids are left out.
//
// `reply` has the receipt's `prompt`, `tokens`, `text`, `finish_reason` and `digest`; its `reasoning`, `answer` and
// `calls`; and `rows`, each a `token` with its `bytes`, its `logprob` and the likeliest `others`.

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
function offsetsOf(rows, start) {
  const decoder = newDecoder();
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

function toolCalls({ calls }) {
  return calls.map(({ id, name, arguments: given }) => ({
    id,
    type: "function",
    function: { name, arguments: new Arguments(given) },
  }));
}

// What `generate --json` prints, with null for what it leaves out.
function lineFields(reply) {
  const { text, tokens, finish_reason, digest, prompt, rows, reasoning, answer } = reply;
  return {
    ...{ text, tokens, finish_reason, digest, prompt_tokens: prompt.length, reasoning, tool_calls: toolCalls(reply) },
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
    tool_calls: toolCalls(reply),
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
  if (reasoning === null) return 0;
  const spelled = tokens.map((token) => String.fromCharCode(...engine.tokenBytes(token)));
  const tag = spelled.join("").indexOf(END_THINK);
  const end = tag < 0 ? spelled.join("").length : tag + END_THINK.length;
  let start = 0;
  return spelled.filter(({ length }) => (start += length) - length < end).length;
}

// An answer of /v1/responses, and the events that build it. `given` holds the fields that do not follow from the reply.
function writeResponse(engine, reply, given) {
  const { reasoning, answer, calls, prompt, tokens, digest } = reply;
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
  if (reasoning)
    addText({ type: "reasoning", summary: [] }, "reasoning_text", reasoning, answer ? "completed" : status);
  if (answer || !calls.length)
    addText({ type: "message", role: "assistant" }, "output_text", answer, status, logprobEntries(reply.rows));
  for (const { id, name, arguments: data } of calls) {
    const whole = new Arguments(data);
    addItem(
      { type: "function_call", call_id: id, name, arguments: new Exactly("") },
      { arguments: whole, status: "completed" },
      (place) => {
        send("function_call_arguments.delta", { ...place, delta: whole });
        send("function_call_arguments.done", { ...place, name, arguments: whole });
      },
    );
  }
  send(status, {});

  const usage = {
    input_tokens: prompt.length,
    input_tokens_details: { cached_tokens: 0, cache_write_tokens: 0 },
    output_tokens: tokens.length,
    output_tokens_details: { reasoning_tokens: thinkingTokens(engine, reply) },
    total_tokens: prompt.length + tokens.length,
  };
  const incomplete_details = status === "incomplete" ? { reason: "max_output_tokens" } : null;
  return { response: { ...begun, status, incomplete_details, output, usage, digest }, events };
}
