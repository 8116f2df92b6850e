// What kind of result holds a receipt, and what it shows that the receipt does not decide.

const PARTS = ["answer", "reasoning", "tool_calls"];
// Their keys are no fields.
const USERS_DATA = ["arguments", "tools", "tool_choice", "metadata", "format", "top_logprobs"];

// A holder may be of several kinds at once, and must then be true as each.
class Shown {
  constructor({ holder, events }) {
    Object.assign(this, { holder, events });
    this.isResponse = isGiven(holder.output) || holder.object === "response" || events.length > 0;
    this.isChat = isGiven(holder.message) || isGiven(holder.delta);
    this.isCompletion = "index" in holder && !(this.isChat || this.isResponse);
    this.hasParts = this.isChat || this.isResponse || PARTS.some((name) => isGiven(holder[name]));
    this.callNames = new Set(this.#named("name").filter(isText));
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

  // The value of each field of that name, at any depth.
  #named(name) {
    const [found, unseen] = [[], [this.holder, this.events]];
    while (unseen.length) {
      const value = unseen.pop();
      if (isObject(value) && name in value) found.push(value[name]);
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
