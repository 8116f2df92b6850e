// What a result shows, beside what it should show, as intattn/runtime/audit/comparing.py.

// To leave one of these out is to say that there is none. Any other may be left out or null, and then says nothing.
const TELLING = [
  "content",
  "text",
  "delta",
  "answer",
  "reasoning",
  "reasoning_content",
  "incomplete_details",
  "tool_calls",
  "function",
  "name",
  "arguments",
  "top_p",
  "max_output_tokens",
  "thinking",
  "input",
  "stop_sequence",
];

const isNothing = (value) => !isGiven(value) || value === "" || isSame(value, []);

// Data whose keys are no names of fields, so that one more or one fewer is a difference.
class Exactly {
  constructor(value) {
    this.value = value;
  }

  matches(shown) {
    return isSame(shown, this.value);
  }
}

// A call's, as text. They may be shown as data, or as JSON that is spelled anew.
class Arguments extends Exactly {
  matches(shown) {
    const [one, other] = [shown, this.value].map((value) => {
      try {
        return isText(value) ? parsed(value) : value;
      } catch {
        return value;
      }
    });
    return isSame(one, other);
  }
}

// Each field is compared, or else listed as not checked. Paths have dots between names, and no indices.
class Comparison {
  differences = [];
  notChecked = new Set();

  add(shown, expected, path = "") {
    if (shown instanceof Disagreement) for (const each of shown.values) this.add(each, expected, path);
    else if (expected instanceof Exactly) this.#note(expected.matches(shown), shown, expected, path);
    else if (isObject(shown) && isObject(expected)) this.#addFields(shown, expected, path && `${path}.`);
    else if (Array.isArray(shown) && Array.isArray(expected) && shown.length === expected.length)
      shown.forEach((item, index) => this.add(item, expected[index], path));
    else this.#note(isSame(shown, expected) || (isNothing(shown) && isNothing(expected)), shown, expected, path);
    return this;
  }

  #addFields(shown, expected, prefix) {
    for (const [name, field] of Object.entries(shown)) {
      if (!Object.hasOwn(expected, name) && isGiven(field)) this.notChecked.add(prefix + name);
    }
    for (const [name, truth] of Object.entries(expected)) {
      if (isGiven(shown[name]) || TELLING.includes(name)) this.add(shown[name], truth, prefix + name);
    }
  }

  #note(agrees, shown, expected, path) {
    if (!agrees) this.differences.push({ path, shown, expected });
  }

  refusal() {
    const [{ path, shown, expected }] = this.differences;
    const [claimed, given] = [shown, expected].map(plainData);
    const areTexts = [claimed, given].every((value) => isText(value) || !isGiven(value));
    const difference = mapFields({ claimed, given }, (value) => (areTexts ? (value ?? "") : written(value)));
    return invalid(`The result's ${path} is not that of its receipt.`, { difference });
  }
}

function plainData(value) {
  if (value instanceof Exactly) return value.value;
  if (value instanceof Disagreement) return value.values;
  return Array.isArray(value) ? value.map(plainData) : isObject(value) ? mapFields(value, plainData) : value;
}
