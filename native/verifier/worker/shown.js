// What kind of result holds a receipt, and what it shows that the receipt does not decide.

const PARTS = ["answer", "reasoning", "tool_calls"];
// Their keys are no fields.
const USERS_DATA = ["arguments", "input", "tools", "tool_choice", "metadata", "format", "top_logprobs"];

// A holder may be of several kinds at once, and must then be true as each.
class Shown {
  constructor({ holder, events }) {
    Object.assign(this, { holder, events });
    this.isResponse = isGiven(holder.output) || holder.object === "response" || events.length > 0;
    this.isChat = isGiven(holder.message) || isGiven(holder.delta);
    this.isMessage = isGiven(holder.content) || holder.type === "message";
    this.isServedChat = this.isChat || this.isResponse || this.isMessage;
    this.isCompletion = "index" in holder && !this.isServedChat;
    this.hasParts = this.isServedChat || PARTS.some((name) => isGiven(holder[name]));
    this.tools = toolsOf(this.#having("name"));
    // The most likeliest tokens that any position shows.
    this.width = this.#named("top_logprobs")
      .filter(Array.isArray)
      .flatMap((rows) => (this.isCompletion || rows === holder.top_logprobs ? rows : [rows]))
      .reduce((most, row) => Math.max(most, Array.isArray(row) || isObject(row) ? Object.keys(row).length : 0), 0);
    this.hasLogprobs =
      this.width > 0 || this.#named("logprobs").some((value) => value && !isNothing(value) && !isSame(value, {}));
  }

  tableColumn(name) {
    const column = this.isCompletion && isObject(this.holder.logprobs) && this.holder.logprobs[name];
    return Array.isArray(column) ? column : [];
  }

  scoresPrompt({ tokens }) {
    return ["tokens", "token_logprobs"].some((name) => this.tableColumn(name).length > tokens.length);
  }

  #named(name) {
    return this.#having(name).map((holder) => holder[name]);
  }

  // Each object with a field of that name, at any depth.
  #having(name) {
    const [found, unseen] = [[], [this.holder, this.events]];
    while (unseen.length) {
      const value = unseen.pop();
      if (isObject(value) && name in value) found.push(value);
      const inner = isObject(value)
        ? Object.values(without(value, ...USERS_DATA))
        : value instanceof Disagreement
          ? value.values
          : value;
      if (Array.isArray(inner)) for (const each of inner) unseen.push(each);
    }
    return found;
  }
}

// The tools that are called, with the types that their arguments have.
function toolsOf(calls) {
  const tools = new Map();
  for (const call of calls.filter(({ name }) => isText(name))) {
    const types = tools.get(call.name) ?? tools.set(call.name, new Map()).get(call.name);
    let given = "arguments" in call ? call.arguments : call.input;
    // A stream may have sent the start of a call that then failed.
    if (isText(given)) given = dataOf(["", "}", '"}'].map((end) => objectIn(given + end)).find(Boolean) ?? "{}");
    for (const [key, value] of Object.entries(isObject(given) ? given : {}))
      types.set(key, (types.get(key) ?? new Set()).add(valueKindOf(written(value))));
  }
  return tools;
}
