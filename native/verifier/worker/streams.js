// Joining a stream's chunks or events into what its reader would have seen, as intattn/runtime/audit/streams.py.

// The texts and lists that a stream sends in pieces.
const GROWING = [
  "content",
  "reasoning_content",
  "name",
  "arguments",
  "text",
  "delta",
  "logprobs",
  "tokens",
  "token_logprobs",
  "top_logprobs",
  "text_offset",
];
const LAST_EVENTS = ["response.completed", "response.incomplete"];
// The events of /v1/messages, with their fields. All of a "message_delta" become the message's.
const BLOCK_EVENTS = new Map([
  ["message_start", ["message"]],
  ["message_delta", null],
  ["message_stop", []],
  ["content_block_start", ["index", "content_block"]],
  ["content_block_delta", ["index", "delta"]],
  ["content_block_stop", ["index"]],
]);
// Each kind of a block's delta, with its field and the block's field that it adds to.
const BLOCK_DELTAS = new Map([
  ["text_delta", ["text", "text"]],
  ["thinking_delta", ["thinking", "thinking"]],
  ["input_json_delta", ["partial_json", "input"]],
]);

// Values that should agree and do not. Each of them is compared.
class Disagreement {
  constructor(values) {
    this.values = values;
  }
}

// The chunks of several streams may be mixed, as in a log. Their ids tell them apart.
function* withStreamsJoined(values) {
  const streams = new Map();
  const ended = (key) => {
    const stream = streams.get(key);
    streams.delete(key);
    return stream.joined();
  };
  let latest = ""; // the key of the last value's stream
  for (const { place, content } of values) {
    const key = streamKey(content);
    if (streams.has(latest) && key !== latest && (content === null || streams.get(latest).couldEnd))
      yield ended(latest);
    latest = key;
    if (!key) {
      if (content !== null) yield wholeResult({ place, content });
      continue;
    }
    if (streams.has(key) && !streams.get(key).goesOnWith(content)) yield ended(key);
    if (!streams.has(key)) streams.set(key, new ({ events: Events, blocks: Blocks }[key] ?? Chunks)(place));
    streams.get(key).add(content);
  }
  for (const stream of streams.values()) yield stream.joined();
}

// Empty for what is no part of a stream. A whole completion looks like a chunk, and is a stream of one.
function streamKey(content) {
  const choices = choicesOf(content);
  if (choices) return choices.some((choice) => "message" in choice) ? "" : `id ${written(content.id)}`;
  if (isObject(content) && BLOCK_EVENTS.has(content.type)) return "blocks";
  const isEvent = isObject(content) && !("receipt" in content) && !("format" in content);
  return isEvent && isText(content.type) && content.type.startsWith("response.") ? "events" : "";
}

const indexOf = (choice) => written(choice.index);

class Chunks {
  #place;
  #chunks = [];
  #begun = new Set();
  #ended = new Set();

  constructor(place) {
    this.#place = place;
  }

  get couldEnd() {
    return this.#begun.size === this.#ended.size;
  }

  // A reader stops at a choice's end, so nothing after that may count towards it.
  goesOnWith(chunk) {
    return !isGiven(this.#chunks.at(-1).usage) && !chunk.choices.some((choice) => this.#ended.has(indexOf(choice)));
  }

  add(chunk) {
    this.#chunks.push(chunk);
    for (const choice of chunk.choices) {
      this.#begun.add(indexOf(choice));
      if (isGiven(choice.finish_reason) || isGiven(choice.receipt)) this.#ended.add(indexOf(choice));
    }
  }

  joined() {
    if (this.#chunks.length === 1) return wholeResult({ place: this.#place, content: this.#chunks[0] });
    const pieces = Map.groupBy(
      this.#chunks.flatMap((chunk) => chunk.choices),
      indexOf,
    );
    const inOrder = [...pieces.keys()].sort((one, other) => one.length - other.length || (one < other ? -1 : 1));
    const envelope = joined(this.#chunks.map((chunk) => without(chunk, "choices")));
    const content = { ...envelope, choices: inOrder.map((index) => joined(pieces.get(index))) };
    return wholeResult({ place: this.#place, content });
  }
}

class Events {
  #place;
  #events = [];

  constructor(place) {
    this.#place = place;
  }

  get couldEnd() {
    return LAST_EVENTS.includes(this.#events.at(-1).type);
  }

  goesOnWith(event) {
    return !this.couldEnd && event.type !== "response.created";
  }

  add(event) {
    this.#events.push(event);
  }

  // Each run of deltas becomes one event, and the last event's response is the holder.
  joined() {
    const last = this.#events.at(-1);
    const runs = runsOf(this.#events.slice(0, -1), (event) => (event.type.endsWith(".delta") ? event.type : event));
    const events = [...runs.map((run) => joined(run)), without(last, "response")];
    return { replies: [{ ...replyIn(isObject(last.response) ? last.response : {}, this.#place), events }] };
  }
}

// The events of /v1/messages. They become the message that a client builds, or a fault if they are out of order.
class Blocks {
  #place;
  #events = [];
  #message = { type: "message" };
  #blocks = [];

  constructor(place) {
    this.#place = place;
  }

  get couldEnd() {
    return this.#events.at(-1).type === "message_stop";
  }

  goesOnWith(event) {
    return !this.couldEnd && event.type !== "message_start";
  }

  add(event) {
    this.#events.push(event);
  }

  joined() {
    const stray = this.#events.find((event) => !this.#takes(event));
    const receipt = stray && invalid(`Its stream has a ${stray.type} that is out of place.`);
    if (stray) return { replies: [{ place: this.#place, receipt, holder: {}, events: [] }] };
    const unknown = Object.fromEntries(this.#events.flatMap(unknownFields));
    return { replies: [replyIn({ ...this.#message, ...unknown, content: this.#blocks }, this.#place)] };
  }

  #takes(event) {
    const { type, index, message, content_block: block, delta, usage } = event;
    const [blocks, isOpen] = [this.#blocks, !("digest" in this.#message)];
    const isLast = blocks.length > 0 && index === blocks.length - 1;
    const [source, target] = BLOCK_DELTAS.get(delta?.type) ?? [];
    if (type === "message_stop" || type === "content_block_stop") return type === "message_stop" || isLast;
    if (!isOpen || (type === "message_start" && !isSame(message?.usage?.output_tokens ?? 0, 0))) return false;
    if (type === "message_start" && isSame(message?.content, []) && message.stop_reason === null && !blocks.length)
      Object.assign(this.#message, message);
    else if (type === "content_block_start" && isObject(block) && index === blocks.length)
      blocks.push({ ...block, ...(isSame(block.input, {}) && { input: "" }) });
    else if (
      type === "content_block_delta" &&
      source &&
      isLast &&
      [delta?.[source], blocks.at(-1)[target]].every(isText)
    )
      blocks.at(-1)[target] += delta[source];
    else if (type === "message_delta" && isObject(delta) && isObject(usage)) {
      const read = without(isObject(this.#message.usage) ? this.#message.usage : {}, "output_tokens");
      this.#message = joined([without(this.#message, "usage"), delta, without(event, "type", "delta", "usage")]);
      this.#message.usage = joined([read, usage]);
    } else return false;
    return true;
  }
}

// Of an event that is in its place. They are listed as not checked.
function unknownFields(event) {
  const others = (path, fields, ...known) =>
    Object.entries(without(fields, "type", ...known)).map(([name, field]) => [path + name, field]);
  const { type, delta } = event;
  return [
    ...(type === "message_delta" ? [] : others("events.", event, ...BLOCK_EVENTS.get(type))),
    ...(type === "content_block_delta" ? others("events.delta.", delta, BLOCK_DELTAS.get(delta.type)[0]) : []),
  ];
}

// Each call of a chat's stream comes in pieces, which have its index.
function withCallsJoined(calls) {
  return calls.every(isObject) ? runsOf(calls, indexOf).map((run) => joined(run)) : calls;
}

function runsOf(items, keyOf) {
  const runs = [];
  for (const item of items) {
    if (runs.length && keyOf(runs.at(-1)[0]) === keyOf(item)) runs.at(-1).push(item);
    else runs.push([item]);
  }
  return runs;
}

function joined(all, name = "") {
  const pieces = all.filter(isGiven);
  if (pieces.length < 2) return pieces[0] ?? null;
  if (pieces.every(isObject) && ["", "delta", "logprobs", "function"].includes(name)) {
    const fields = Map.groupBy(pieces.flatMap(Object.entries), ([key]) => key);
    return Object.fromEntries(
      [...fields].map(([key, pairs]) => [
        key,
        joined(
          pairs.map(([, field]) => field),
          key,
        ),
      ]),
    );
  }
  if (name === "tool_calls" && pieces.every(Array.isArray)) return withCallsJoined(pieces.flat());
  if (GROWING.includes(name) && pieces.every(isText)) return pieces.join("");
  if (GROWING.includes(name) && pieces.every(Array.isArray)) return pieces.flat();
  return pieces.every((piece) => isSame(piece, pieces[0])) ? pieces[0] : new Disagreement(pieces);
}
