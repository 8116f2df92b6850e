// JSON as Python reads it: long integers keep their digits, 2.0 is no integer, and a repeated key is refused.

const JSON_STRING = String.raw`"[^"\\]*(?:\\.[^"\\]*)*"`;

function exactly(value, context) {
  if (!Number.isInteger(value)) return value;
  if (!context) {
    if (Number.isSafeInteger(value)) return value;
    throw unchecked("This browser cannot read an integer past 2^53. A newer one can.");
  }
  if (/[.e]/i.test(context.source)) return new Number(value); // boxed, so that it passes only for a real number
  return Number.isSafeInteger(value) ? value : BigInt(context.source);
}

function parsed(text) {
  let keys = -1; // the whole value has one too
  let value;
  try {
    value = JSON.parse(text, function (key, member, context) {
      keys += !Array.isArray(this);
      return exactly(member, context);
    });
  } catch (error) {
    if (error instanceof Refusal) throw error;
    if (error instanceof SyntaxError && !/[:,[]\s*(NaN|-?Infinity)\s*[,\]}]/.test(text))
      throw invalid(`It is not valid JSON, and may be cut short: ${error.message}.`);
    throw unchecked(`This page cannot read its JSON, though intattn verify may: ${error.message}.`);
  }
  for (const [, colon] of text.matchAll(new RegExp(`${JSON_STRING}\\s*(:)?`, "g"))) keys -= Boolean(colon);
  if (keys) throw invalid("It has a repeated key, and readers disagree on which one counts.");
  return value;
}

const isObject = (value) => Object.getPrototypeOf(value ?? 0) === Object.prototype;
const isText = (value) => typeof value === "string";
const isFlag = (value) => typeof value === "boolean";
const isInteger = (value) => Number.isInteger(value) || typeof value === "bigint";
const isReal = (value) => isInteger(value) || typeof value === "number" || value instanceof Number;
const isGiven = (value) => value !== undefined && value !== null;
const listOf = (test) => (value) => Array.isArray(value) && value.every(test);

const mapFields = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value, name)]));
const keepFields = (object, test) =>
  Object.fromEntries(Object.entries(object).filter(([name, value]) => test(value, name)));
const without = (object, ...names) => keepFields(object, (_, name) => !names.includes(name));

// 1 is 1.0, but it is not true.
function isSame(one, other) {
  if (isObject(one) && isObject(other)) {
    const names = Object.keys(one);
    return (
      names.length === Object.keys(other).length &&
      names.every((name) => Object.hasOwn(other, name) && isSame(one[name], other[name]))
    );
  }
  if (Array.isArray(one) && Array.isArray(other))
    return one.length === other.length && one.every((item, index) => isSame(item, other[index]));
  return isReal(one) && isReal(other) ? one.valueOf() == other.valueOf() : (one ?? null) === (other ?? null);
}

function written(value) {
  if (Array.isArray(value)) return `[${value.map(written).join(", ")}]`;
  if (!isObject(value)) return typeof value === "bigint" ? String(value) : JSON.stringify(value ?? null);
  const members = Object.entries(value).map(([key, member]) => `${JSON.stringify(key)}: ${written(member)}`);
  return `{${members.join(", ")}}`;
}
