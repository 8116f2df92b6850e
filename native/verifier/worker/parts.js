// Splitting a chat's whole reply into thinking, the answer and tool calls, as intattn/runtime/text/parts.py,
// thinking.py and calls/reading.py.

const PYTHON_TAG = "<|python_tag|>";
const TOOL_NAME = /[\w.-]*/y;
const HELD_HEAD = /\{[ \n]{0,9}("type": ?"function",[ \n]{0,9})?"name": ?"[\w.-]*"/y;
const [ARGUMENT_KEYS, OTHER_KEYS] = [
  ["arguments", "parameters", "args", "input"],
  ["name", "id", "type"],
];
const DEFINITIONS = ['{"type": "object"', '{"properties": ', '{"$defs": ', '{"additionalProperties": '];

function callFormOf(template) {
  const has = (sign) => template.includes(sign);
  const fits = ({ signs, unless }) => signs.every(has) && !(unless && has(unless));
  return Object.values(CALL_FORMS).find(fits) ?? CALL_FORMS.tagged;
}

function thinkingFormOf(spelling) {
  const inTemplate = THINKING_FORMS.find(({ end }) => spelling.chatTemplate.includes(end));
  return inTemplate ?? THINKING_FORMS.find(({ end }) => spelling.hasToken(end)) ?? null;
}

const thinkingOf = ({ think_start: start = "", think_end: end }) => (end ? { start, end } : null);

// `reasoning` is null where the reply has not thought.
function splitThinking(text, thinking) {
  if (!thinking || !stripStart(text).startsWith(thinking.start)) return { reasoning: null, rest: text };
  const thought = stripStart(text).slice(thinking.start.length);
  const end = thought.indexOf(thinking.end);
  const rest = end < 0 ? "" : stripStart(thought.slice(end + thinking.end.length));
  return { reasoning: stripStart(stripEnd(end < 0 ? thought : thought.slice(0, end))), rest };
}

// One that is being read. It begins once it is a tool's, and likely to be whole.
class CallRead {
  name = "";
  written = ""; // all of its arguments but the last brace
  #hasBegun = false;

  constructor(tools, begin, give) {
    Object.assign(this, { tools, begin, give });
  }

  write = (text) => {
    this.written += text;
    const mayBeDefinition = (other) => this.written.startsWith(other) || other.startsWith(this.written);
    if (this.#hasBegun) this.give("arguments", text);
    else if (this.tools.has(this.name) && !DEFINITIONS.some(mayBeDefinition)) this.#catchUp();
  };

  end() {
    this.written ||= "{";
    const given = dataOf(`${this.written}}`);
    if (!this.tools.has(this.name)) return null;
    const isSchema = given.type === "object" && isObject(given.properties);
    if (!this.#hasBegun && isSchema && !this.tools.get(this.name).has("properties")) return null;
    this.#catchUp();
    this.give("arguments", "}");
    this.give("call_end", "");
    return { name: this.name, arguments: given };
  }

  #catchUp() {
    if (this.#hasBegun) return;
    this.#hasBegun = true;
    this.begin(this.name);
    this.give("arguments", this.written);
  }
}

class CallReader {
  calls = [];
  #said = 0;
  #hasAnswered = false;
  #lineBreak = "";

  constructor(text, calling, give) {
    const cursor = new Cursor(text);
    Object.assign(this, calling, { cursor, give, values: new Values(cursor, calling.form.syntax) });
    const { opening, joiner, end } = calling.form;
    const between = opening + joiner + end + CALL_FORMS.tagged.joiner + PYTHON_TAG;
    this.markers = [...between.match(/<[^<>]+>|\[[A-Z_]+\]/g), ";"];
  }

  read() {
    const { cursor, form, isHeld } = this;
    const openings = [form.opening, form.other_opening, ...(isHeld ? [] : [CALL_FORMS.tagged.opening])].filter(Boolean);
    const bare = !form.opening ? ["{", PYTHON_TAG] : this.bare ? ["{"] : [];
    if (bare.length && form.lead.includes("[") && !isHeld) bare.push("[");
    cursor.run(WHITE_RUN);
    const found = cursor.sees(...openings, ...bare);
    if (found) this.#runOfCalls();
    if (bare.includes(found) && this.calls.length && !isHeld) openings.push("{");
    while (!this.alone && cursor.until(...openings)[1]) this.#runOfCalls();
    this.#say(cursor.text.length);
    return this.calls;
  }

  #say(end) {
    if (end <= this.#said) return;
    this.give("answer", this.#lineBreak + this.cursor.text.slice(this.#said, end));
    [this.#said, this.#hasAnswered, this.#lineBreak] = [end, true, ""];
  }

  #runOfCalls() {
    const [cursor, start] = [this.cursor, this.cursor.at];
    this.#say(this.#said + stripEnd(cursor.text.slice(this.#said, start)).length);
    let [resume, textEnd, inList, call] = [start + 1, this.#said, false, null];
    const begin = (name) => {
      this.#say(textEnd);
      this.give("call", name);
    };
    for (;;) {
      let gap = "";
      for (let mark; cursor.run(WHITE_RUN), (mark = cursor.takes(...this.markers, ...(inList ? ",]" : "")));)
        [gap, inList] = [gap + mark, inList && mark !== "]"];
      if (call) this.#said = resume = cursor.at;
      inList = Boolean(cursor.takes("[")) || inList;
      const reading = new CallRead(this.tools, begin, this.give);
      const isOpened = inList || gap.includes(this.form.opening);
      if (!isWellFormed(() => this.#call(reading, cursor.at === start, isOpened))) break;
      if ((call = reading.end())) {
        this.calls.push(call);
        [this.#said, this.#lineBreak] = [cursor.at, this.#hasAnswered ? "\n" : ""];
      } else if (this.isHeld) break;
      resume = textEnd = cursor.at;
    }
    cursor.at = resume;
  }

  #call(call, isBare, isOpened) {
    const { cursor, form } = this;
    cursor.run(WHITE_RUN);
    if (cursor.sees("{")) return this.#jsonCall(call, isBare);
    if (form.head.startsWith("{") || !isOpened) throw new Malformed();
    const [before, after] = form.head.split("%s");
    cursor.expect(before);
    call.name = cursor.run(TOOL_NAME);
    if (cursor.takes(form.id_mark)) cursor.run(TOOL_NAME);
    cursor.expect(after);
    this.values.members(call.write, form.syntax, this.tools.get(call.name));
  }

  #jsonCall(call, isBare) {
    const [{ cursor, values }, start] = [this, this.cursor.at];
    let hasOther = false;
    for (let mark; (mark = cursor.takes(...(cursor.at === start ? "{" : ",}"))) !== "}"; cursor.run(WHITE_RUN)) {
      const key = values.key();
      cursor.expect(":");
      cursor.run(WHITE_RUN);
      let text = "";
      if (!mark || key === "description" || (key === "name" && call.name)) throw new Malformed();
      if (key === "name") {
        values.string((piece) => (text += piece));
        if (isBare && this.isHeld && !matchAt(HELD_HEAD, cursor.text, start)) throw new Malformed();
        call.name = text;
      } else if (!ARGUMENT_KEYS.includes(key) || call.written) {
        values.value(() => {});
        hasOther ||= !OTHER_KEYS.includes(key);
      } else if (values.string((piece) => (text += piece)) || cursor.takes("null")) {
        if (!(text = objectIn(text))) throw new Malformed();
        call.write(text.slice(0, -1));
      } else values.members(call.write, jsonSyntax());
    }
    if (!call.name || (hasOther && !call.written)) throw new Malformed();
  }
}

// `pieces` are each a kind and its text, in order. Under an empty layout, all of the text is the answer.
function partsOf(text, { thinking, calling }) {
  const [{ reasoning, rest }, pieces] = [splitThinking(text, thinking), []];
  const give = (kind, piece) => {
    if (pieces.at(-1)?.[0] === kind) pieces.at(-1)[1] += piece;
    else if (piece || kind === "call_end") pieces.push([kind, piece]);
  };
  give("reasoning", reasoning);
  const calls = calling ? new CallReader(rest, calling, give).read() : [];
  if (!calling) give("answer", rest);
  const answer = pieces.flatMap(([kind, piece]) => (kind === "answer" ? [piece] : [])).join("");
  return { reasoning, answer, calls, pieces };
}
