// Joining a stream's chunks or events into what its reader would have seen, as intattn/runtime/audit/streams.py.

// The texts and lists that a stream sends in pieces.
const GROWING = [
  "content",
  "reasoning_content",
  "tool_calls",
  "text",
  "delta",
  "logprobs",
  "tokens",
  "token_logprobs",
  "top_logprobs",
  "text_offset",
];
const LAST_EVENTS = ["response.completed", "response.incomplete"];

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
    if (!streams.has(key)) streams.set(key, key === "events" ? new Events(place) : new Chunks(place));
    streams.get(key).add(content);
  }
  for (const stream of streams.values()) yield stream.joined();
}

// Empty for what is no part of a stream. A whole completion looks like a chunk, and is a stream of one.
function streamKey(content) {
  const choices = choicesOf(content);
  if (choices) return choices.some((choice) => "message" in choice) ? "" : `id ${written(content.id)}`;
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
    const [runs, last] = [[], this.#events.at(-1)];
    for (const event of this.#events.slice(0, -1)) {
      if (event.type.endsWith(".delta") && runs.at(-1)?.[0].type === event.type) runs.at(-1).push(event);
      else runs.push([event]);
    }
    const events = [...runs.map((run) => joined(run)), without(last, "response")];
    return { replies: [{ ...replyIn(isObject(last.response) ? last.response : {}, this.#place), events }] };
  }
}

function joined(all, name = "") {
  const pieces = all.filter(isGiven);
  if (pieces.length < 2) return pieces[0] ?? null;
  if (pieces.every(isObject) && ["", "delta", "logprobs"].includes(name)) {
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
  if (GROWING.includes(name) && pieces.every(isText)) return pieces.join("");
  if (GROWING.includes(name) && pieces.every(Array.isArray)) return pieces.flat();
  return pieces.every((piece) => isSame(piece, pieces[0])) ? pieces[0] : new Disagreement(pieces);
}
