// From a call's arguments in any syntax to their JSON, as intattn/runtime/text/calls/arguments.py and cursor.py.

const WHITE = String.raw`[\p{White_Space}\x1c-\x1f]`; // as Python has it
const [IS_WHITE, WHITE_RUN] = [new RegExp(WHITE, "u"), new RegExp(`${WHITE}*`, "uy")];
const [MAX_DEPTH, MAX_NUMBER_CHARACTERS, LONGEST_NULL] = [64, 400, "null\n".length];
const CONSTANTS = { true: "true", True: "true", false: "false", False: "false", null: "null", None: "null" };
const ESCAPES = { b: "\b", f: "\f", n: "\n", r: "\r", t: "\t", "\\": "\\", "/": "/", '"': '"', "'": "'" };
const VALUE_KINDS = { '"': "string", "{": "object", "[": "array", t: "boolean", f: "boolean", n: "null" };

const stripStart = (text) => text.slice(matchAt(WHITE_RUN, text, 0)[0].length);
const escaped = (text) => JSON.stringify(text).slice(1, -1);
const valueKindOf = (text) => VALUE_KINDS[text[0]] ?? "number";
const withoutEnd = (text, end) => (end && text.endsWith(end) ? text.slice(0, -end.length) : text);
const dataOf = (text) => JSON.parse(text, (_, member, context) => exactly(member, context));
const jsonSyntax = () => CALL_FORMS.tagged.syntax;

function stripEnd(text) {
  let end = text.length;
  while (end && IS_WHITE.test(text[end - 1])) end--;
  return text.slice(0, end);
}

function matchAt(pattern, text, start) {
  pattern.lastIndex = start;
  return pattern.exec(text);
}

// The text is not what it began like.
class Malformed extends Error {}

// Whether `read` got through.
function isWellFormed(read) {
  try {
    read();
    return true;
  } catch (error) {
    if (error instanceof Malformed) return false;
    throw error;
  }
}

class Cursor {
  at = 0;

  constructor(text) {
    this.text = text;
  }

  sees(...literals) {
    return literals.find((literal) => this.text.startsWith(literal, this.at)) ?? "";
  }

  takes(...literals) {
    const found = this.sees(...literals);
    this.at += found.length;
    return found;
  }

  expect(form) {
    for (const word of form.split(/\s+/).filter(Boolean)) {
      this.run(WHITE_RUN);
      if (!this.takes(word)) throw new Malformed();
    }
  }

  run(pattern) {
    const found = matchAt(pattern, this.text, this.at)?.[0] ?? "";
    this.at += found.length;
    return found;
  }

  // The text before the first marker, and that marker if there is one.
  until(...markers) {
    const start = this.at;
    while (this.at < this.text.length && !this.sees(...markers)) this.at++;
    return [this.text.slice(start, this.at), this.sees(...markers)];
  }
}

function wholeValue(text) {
  const [cursor, pieces] = [new Cursor(stripStart(stripEnd(text))), []];
  const isRead = isWellFormed(() => new Values(cursor, jsonSyntax()).value((piece) => pieces.push(piece)));
  return isRead && cursor.at === cursor.text.length ? pieces.join("") : null;
}

// The JSON of the arguments in a text of their own, or null.
function objectIn(text) {
  const whole = wholeValue(stripEnd(text) ? text : "{}");
  return whole && valueKindOf(whole) === "object" ? whole : null;
}

class Values {
  #cursor;
  #syntax;
  #quotes;

  constructor(cursor, syntax) {
    [this.#cursor, this.#syntax, this.#quotes] = [cursor, syntax, [syntax.quote, '"', "'"].filter(Boolean)];
  }

  // Writes all of an object but its last brace.
  members(write, syntax, types = new Map(), depth = 0) {
    const cursor = this.#cursor;
    const [before, after] = isSame(syntax, jsonSyntax()) ? ["", ":"] : syntax.key.split("%s");
    cursor.expect(syntax.start);
    write("{");
    for (let separator = ""; this.#goesOn(syntax.end, separator && syntax.separator); separator = ", ") {
      cursor.expect(before);
      const key = this.key();
      cursor.expect(after);
      const label = `${separator}"${escaped(key)}": `;
      if (syntax.quote === "") this.#bareValue(write, label, types.get(key) ?? new Set());
      else {
        write(label);
        this.value(write, depth + 1);
      }
    }
  }

  key() {
    let key = "";
    this.#cursor.run(WHITE_RUN);
    if (this.string((piece) => (key += piece))) return key;
    key = stripEnd(this.#cursor.run(/[^\n<>=:,(){}[\]"']*/y));
    if (!key) throw new Malformed();
    return key;
  }

  value(write, depth = 0) {
    const cursor = this.#cursor;
    if (depth > MAX_DEPTH) throw new Malformed();
    cursor.run(WHITE_RUN);
    if (cursor.sees(...this.#quotes)) {
      write('"');
      this.string((text) => write(escaped(text)));
      write('"');
    } else if (cursor.sees("{")) {
      this.members(write, jsonSyntax(), new Map(), depth);
      write("}");
    } else if (cursor.takes("[")) {
      write("[");
      for (let separator = ""; this.#goesOn("]", separator); separator = ", ") {
        write(separator);
        this.value(write, depth + 1);
      }
      write("]");
    } else {
      const word = cursor.run(/[\w.+-]*/y);
      const isNumber = word.length <= MAX_NUMBER_CHARACTERS && /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/.test(word);
      if (Object.hasOwn(CONSTANTS, word)) write(CONSTANTS[word]);
      else if (isNumber && Number.isFinite(Number(word))) write(word);
      else throw new Malformed();
    }
  }

  // Gives its text, if one comes next.
  string(give) {
    const cursor = this.#cursor;
    const quote = cursor.takes(...this.#quotes);
    while (quote) {
      const [text, found] = cursor.until(quote, ...(quote === this.#syntax.quote ? [] : ["\\"]));
      give(text);
      if (!cursor.takes(found)) throw new Malformed();
      if (found === "\\") give(this.#escape());
      else if (quote !== "'") return true;
      else {
        const space = cursor.run(WHITE_RUN);
        if (cursor.sees(...",:)]}") || cursor.at === cursor.text.length) return true;
        give(quote + space);
      }
    }
    return false;
  }

  #goesOn(end, separator) {
    for (const expected of [separator, ""]) {
      this.#cursor.run(WHITE_RUN);
      if (this.#cursor.takes(end)) return false;
      this.#cursor.expect(expected);
    }
    return true;
  }

  #escape() {
    const [cursor, start] = [this.#cursor, this.#cursor.at];
    const codeOf = () => parseInt(cursor.run(/u[\da-fA-F]{4}|x[\da-fA-F]{2}|U[\da-fA-F]{8}/y).slice(1), 16);
    const letter = cursor.takes(...Object.keys(ESCAPES));
    if (letter) return ESCAPES[letter];
    const [code, after] = [codeOf(), cursor.at];
    if (!(code <= 0x10ffff)) {
      cursor.at = start;
      return "\\";
    }
    if (code >= 0xd800 && code < 0xdc00 && cursor.takes("\\")) {
      const low = codeOf();
      if (low >= 0xdc00 && low < 0xe000) return String.fromCharCode(code, low);
      cursor.at = after;
    }
    return String.fromCodePoint(code).toWellFormed();
  }

  // A string, unless it reads as another type that the argument may have.
  #bareValue(write, label, types) {
    const [cursor, end] = [this.#cursor, this.#syntax.after.trim()];
    const [padding] = this.#syntax.after.split(end);
    cursor.takes(padding);
    const [held, found] = cursor.until(end);
    const text = withoutEnd(held, padding);
    const isText = types.has("string") && [...types].every((type) => type === "string" || type === "null");
    const hasBegun = isText && [...stripStart(stripEnd(held))].length > LONGEST_NULL;
    if (hasBegun) write(`${label}"${escaped(text)}`);
    if (!cursor.takes(found)) throw new Malformed();
    if (hasBegun) return write('"');
    const other = wholeValue(text);
    const fits = other && valueKindOf(other) !== "string" && (types.has(valueKindOf(other)) || !types.has("string"));
    write(fits ? label + other : `${label}"${escaped(text)}"`);
  }
}
