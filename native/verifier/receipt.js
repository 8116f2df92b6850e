// Finding receipts in a file, and all that can be checked of one with no model. docs/receipts.md has the format.

const MAX_RECEIPT_BYTES = 2 ** 28;
const WHOLE_SETTINGS = ["max_tokens", "top_k", "seed"];
const REAL_SETTINGS = ["temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"];
const CONSTRAINTS = ["schema", "regex", "grammar"];

// Why a receipt is not called valid. `index` is that of the output token at fault, if one is.
class Refusal extends Error {
  constructor(verdict, message, index = null) {
    super(message);
    Object.assign(this, { verdict, index });
  }
}
const invalid = (message, index) => new Refusal("invalid", message, index);
const unchecked = (message, index) => new Refusal("unchecked", message, index);

// ---- Files ----

function textOf(file) {
  if (file.size > MAX_RECEIPT_BYTES) throw unchecked(`${file.name} is larger than the limit of 256 MiB.`);
  const bytes = new Uint8Array(new FileReaderSync().readAsArrayBuffer(file));
  const encoding = { "255,254": "UTF-16LE", "254,255": "UTF-16BE" }[bytes.subarray(0, 2).join()] ?? "UTF-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    throw invalid(`${file.name} is not ${encoding} text.`);
  }
}

// A repeated key is refused, since readers disagree on which one counts.
function parsed(text, place) {
  let keys = -1; // the whole value has one too
  function revive(key, value, context) {
    keys += !Array.isArray(this);
    const isRounded = key === "seed" && typeof value === "number" && !Number.isSafeInteger(value);
    if (isRounded && !context) throw unchecked("This browser cannot read a seed past 2^53. A newer one can.");
    return isRounded && /^\d+$/.test(context.source) ? BigInt(context.source) : value;
  }
  let value;
  try {
    value = JSON.parse(text, revive);
  } catch (error) {
    throw error instanceof Refusal ? error : invalid(`${place} is not valid JSON: ${error.message}.`);
  }
  for (const [, colon] of text.matchAll(/"[^"\\]*(?:\\.[^"\\]*)*"\s*(:)?/g)) keys -= Boolean(colon);
  if (keys) throw invalid(`${place} has a repeated key.`);
  return value;
}

// Each receipt of a file, alone or inside a result, with its place. `get` refuses one that cannot be read.
function findReceipts(file) {
  const text = textOf(file);
  const lines = [...text.split(/\r\n?|\n/).entries()].filter(([, line]) => line.trim());
  if (!lines.length) throw unchecked(`${file.name} is empty: it holds no receipt.`);
  const isLog = lines.length > 1 && lines.some(([, line]) => line.startsWith("{") && line.trimEnd().endsWith("}"));
  const parts = isLog ? lines.map(([index, line]) => [`${file.name}, line ${index + 1}`, line]) : [[file.name, text]];
  return parts.flatMap(([place, part]) => {
    try {
      const value = parsed(part, place);
      if (!isObject(value) || "format" in value) return [{ place, get: () => value }];
      if (!listOf(isObject)(value.choices) || !value.choices.length) return [inResult(value, place)];
      return value.choices.map((choice, number) => inResult(choice, `${place}, choice ${number}`));
    } catch (error) {
      return [{ place, get: () => raise(error) }];
    }
  });
}

function inResult(result, place) {
  const absence = unchecked(`${place} holds no receipt. A request must ask for one.`);
  return { place, isInResult: true, get: () => result.receipt ?? raise(absence) };
}

function raise(error) {
  throw error;
}

// ---- Fields ----

const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const isText = (value) => typeof value === "string";
const isFlag = (value) => typeof value === "boolean";
const isReal = (value) => typeof value === "number";
const isWhole = (value) => Number.isInteger(value) && value >= 0 && value < 2 ** 31;
const isSeed = (value) => (Number.isSafeInteger(value) || typeof value === "bigint") && value >= 0 && value < 2n ** 64n;
const isDigest = (value) => isText(value) && /^[0-9a-f]{64}$/.test(value);
const isRevision = (value) => value === null || isText(value);
const isBias = (value) => Array.isArray(value) && value.length === 2 && isWhole(value[0]) && isReal(value[1]);
const listOf = (test) => (value) => Array.isArray(value) && value.every(test);

// Returns whether it has any of the optional fields.
function checkFields(value, where, required, optional = {}) {
  const tests = new Map(Object.entries({ ...required, ...optional }));
  for (const [name, field] of Object.entries(value)) {
    if (!tests.has(name)) throw invalid(`${where} has the unknown field "${name.slice(0, 40)}".`);
    if (!tests.get(name)(field)) throw invalid(`${where} has a malformed "${name}".`);
  }
  const missing = Object.keys(required).find((name) => !Object.hasOwn(value, name));
  if (missing) throw invalid(`${where} lacks the field "${missing}".`);
  return Object.keys(value).length > Object.keys(required).length;
}

function checkForm(receipt) {
  if (!isObject(receipt) || receipt.format !== "intattn receipt")
    throw invalid('This is not a receipt: it lacks "format": "intattn receipt".');
  for (const [name, newest] of [["version", 2], ["arithmetic", 1]]) {
    if (isWhole(receipt[name]) && receipt[name] > newest)
      throw unchecked(`The receipt has ${name} ${receipt[name]}, and this page knows only up to ${newest}.`);
  }
  const version = laterFields(receipt) ? 2 : 1;
  if (receipt.version !== version)
    throw invalid(`The receipt has version ${receipt.version}, but the fields of version ${version}.`);
  const { tokens, chain, masks, reading, settings, model } = receipt;
  if (chain.length !== tokens.length + 1)
    throw invalid(`The receipt has ${tokens.length} tokens, so it needs one more link, not ${chain.length} links.`);
  if (model.adapter) checkFields(model.adapter, "The receipt's adapter", { name: isText, revision: isRevision });
  if (reading) checkFields(reading, "The receipt's reading", { continues: isFlag, amended: isFlag });
  if (masks) checkFields(masks, "The receipt's masks", { library: isText, bits: isText, order: listOf(isWhole) });
  if (Boolean(masks) !== CONSTRAINTS.some((name) => name in settings))
    throw invalid("A receipt must have masks if it has a schema, regex or grammar, and not otherwise.");
}

function laterFields(receipt) {
  const ids = listOf(isWhole);
  const inReceipt = checkFields(
    receipt,
    "The receipt",
    { format: isText, version: isWhole, arithmetic: (value) => value === 1, model: isObject, settings: isObject,
      prompt: ids, tokens: ids, text: isText, finish_reason: isText, chain: listOf(isDigest) },
    { context: (value) => isWhole(value) && value > 0, reading: isObject, masks: isObject },
  );
  const inModel = checkFields(
    receipt.model,
    "The receipt's model",
    { name: isText, revision: isRevision, digest: isDigest },
    { adapter: isObject, weights: (value) => ["fit8", "fit6", "fit4"].includes(value) },
  );
  const inSettings = checkFields(
    receipt.settings,
    "The receipt's settings",
    { max_tokens: isWhole, top_k: isWhole, seed: isSeed, temperature: isReal, top_p: isReal, min_p: isReal,
      repetition_penalty: isReal, stop: listOf(isText), stop_tokens: ids },
    { presence_penalty: isReal, frequency_penalty: isReal, logit_bias: listOf(isBias),
      schema: isText, regex: isText, grammar: isText },
  );
  return inReceipt || inModel || inSettings;
}

// Each token's mask of `size` bytes. No more is inflated than they need, so a bomb gets no further.
async function unpackMasks({ bits, order }, tokens, size) {
  try {
    const distinct = order.reduce((count, index) => (index > count ? NaN : Math.max(count, index + 1)), 0);
    if (order.length !== tokens || Number.isNaN(distinct)) throw new Error("they are too few, or out of order");
    const packed = new Blob([Uint8Array.from(atob(bits), (character) => character.charCodeAt(0))]);
    const reader = packed.stream().pipeThrough(new DecompressionStream("deflate")).getReader();
    const all = new Uint8Array(distinct * size);
    let filled = 0;
    for (let piece; !(piece = await reader.read()).done; filled += piece.value.length) all.set(piece.value, filled);
    if (filled < all.length) throw new Error("they are too few");
    return order.map((index) => all.subarray(index * size, (index + 1) * size));
  } catch (error) {
    throw invalid(`The receipt's masks are malformed: ${error.message}.`);
  }
}
