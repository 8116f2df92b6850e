// From a file to its results, as intattn/runtime/audit/reading.py and saved.py.
//
// A value is a `place` and its `content`, which is a Refusal if it cannot be read, and null at a stream's end.
// A result has `replies`, and an `envelope` if they are choices. A reply has a `place`, a `receipt` or the Refusal that
// says why it has none, the `holder` that is shown beside that, and the `events` that built it.

const RESULTS_REMEDY =
  "This box takes a receipt, or results that hold receipts, as JSON, JSON Lines or a saved stream.";
const RECEIPT_REMEDY = 'Whoever runs the model must ask for one, with --receipt or "receipt": true.';

// `file` is as page.js has read it.
function resultsIn(file) {
  const refuse = (cause, isMisplaced) => new WrongFile(`${cause} ${RESULTS_REMEDY}`, isMisplaced);
  if (file.isModel) throw refuse(`${file.name} is a model, which goes in box 2.`, true);
  if (file.size > LIMITS.MAX_FILE_BYTES)
    throw new WrongFile(`${file.name} is over the limit of ${LIMITS.MAX_FILE_BYTES / 2 ** 20} MiB. Split it by lines.`);
  if (!file.bytes) throw unreadable(file);
  const { text, read } = decoded(new Uint8Array(file.bytes));
  if (!text.trim()) throw refuse(`${file.name} is empty.`);
  const values = [...withFaultsJoined(valuesIn(text, file.name, read))];
  if (values.length === 1 && values[0].content instanceof Refusal)
    throw refuse(`${file.name} cannot be read. ${values[0].content.message}`);
  if (!text.includes(RECEIPT_FORMAT)) throw refuse(`${file.name} holds no receipt. ${RECEIPT_REMEDY}`);
  return [...withReceiptsAttached(withStreamsJoined(values))];
}

// The text, and what makes a value of a part of it. A bad byte costs only its own part.
function decoded(bytes) {
  const encoding = { "255,254": "UTF-16LE", "254,255": "UTF-16BE" }[bytes.subarray(0, 2).join()] ?? "UTF-8";
  let text, isDamaged;
  try {
    text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    [text, isDamaged] = [new TextDecoder(encoding).decode(bytes), true];
  }
  function read(part, place) {
    if (isDamaged && part.includes(REPLACEMENT)) return { place, content: unchecked(`It is not ${encoding} text.`) };
    try {
      return { place, content: parsed(part) };
    } catch (refusal) {
      return { place, content: refusal };
    }
  }
  return { text, read };
}

function* valuesIn(text, name, read) {
  const lines = text.split(/\r\n?|\n/).flatMap((line, index) => (line.trim() ? [[line, `line ${index + 1}`]] : []));
  const items = text.trimStart().startsWith("[") && read(text).content;
  const objects = text.split(/(?<=\n\})\s*(?=\{)/); // as jq prints JSON Lines
  if (Array.isArray(items)) yield* items.map((content, index) => ({ place: `item ${index + 1}`, content }));
  else if (lines.some(([line]) => line.startsWith("data:"))) yield* eventsIn(lines, read);
  else if (lines.length > 1 && lines.some(([line]) => line.startsWith("{") && line.trimEnd().endsWith("}")))
    for (const [line, place] of lines) yield read(line, place);
  else for (const [index, part] of objects.entries()) yield read(part, objects.length > 1 ? `item ${index + 1}` : name);
}

// Server-sent events, with any JSON Lines among them. What else an event's lines say becomes a field of it.
function* eventsIn(lines, read) {
  let others = {};
  for (const [line, place] of lines) {
    const [, field, text] = /^(data|event|id|retry|): ?(.*)$/s.exec(line) ?? [line, "data", line];
    if (field !== "data") others[`${field || "comment"}:`] = text.trim();
    else if (text.trim() === "[DONE]") yield { place, content: null };
    else {
      const { content } = read(text, place);
      if (isObject(content))
        Object.assign(content, others["event:"] === content.type ? without(others, "event:") : others);
      others = {};
      yield { place, content };
    }
  }
}

// A run of lines that cannot be read is one fault, so that a file of another kind does not give millions.
function* withFaultsJoined(values) {
  let [first, more] = [null, 0];
  const fault = () => {
    const { verdict, message } = first.content;
    return more ? { ...first, content: new Refusal(verdict, `${message} Nor can the next ${more} be read.`) } : first;
  };
  for (const value of values) {
    if (value.content instanceof Refusal) [first, more] = first ? [first, more + 1] : [value, 0];
    else {
      if (first) yield fault();
      first = null;
      yield value;
    }
  }
  if (first) yield fault();
}

// Null if it is no answer or chunk that holds choices.
const choicesOf = (content) =>
  isObject(content) && !("format" in content) && listOf(isObject)(content.choices) ? content.choices : null;

function wholeResult({ place, content }) {
  const choices = choicesOf(content);
  if (choices?.length) {
    const replies = choices.map((choice, number) =>
      replyIn(choice, choices.length > 1 ? `${place}, choice ${number}` : place),
    );
    return { replies, envelope: without(content, "choices") };
  }
  const isHolder =
    isObject(content) &&
    !("format" in content) &&
    ["receipt", "digest", "line", "choices", "error"].some((name) => name in content);
  return { replies: [isHolder ? replyIn(content, place) : { place, receipt: content, holder: {}, events: [] }] };
}

function replyIn(result, place) {
  if (isGiven(result.receipt))
    return { place, receipt: result.receipt, holder: without(result, "receipt"), events: [] };
  const cause = isGiven(result.error)
    ? `Its request failed, so it has no receipt: ${written(result.error).slice(0, 200)}`
    : `It has no receipt${isGiven(result.digest) ? "" : ", and may be cut short"}. ${RECEIPT_REMEDY}`;
  return { place, receipt: unchecked(cause), holder: result, events: [] };
}

// `generate --json --receipt` writes a result and then its receipt, apart.
function* withReceiptsAttached(results) {
  let waiting = null;
  for (const result of results) {
    const [{ receipt, holder }] = result.replies;
    const isBare = !result.envelope && !Object.keys(holder).length && Array.isArray(receipt?.chain);
    const isItsReceipt = waiting && isBare && isSame(receipt.chain.slice(-1), [waiting.holder.digest]);
    if (waiting) yield { replies: [isItsReceipt ? { ...waiting, receipt } : waiting] };
    waiting = !result.envelope && receipt instanceof Refusal && "digest" in holder ? result.replies[0] : null;
    if (!waiting && !isItsReceipt) yield result;
  }
  if (waiting) yield { replies: [waiting] };
}
