// All that can be checked of a receipt with no model. docs/receipts.md has the format.

const RECEIPT_FORMAT = "intattn receipt";

const isBias = (value) => Array.isArray(value) && value.length === 2 && isInteger(value[0]) && isReal(value[1]);
const KINDS = {
  integer: isInteger,
  real: isReal,
  flag: isFlag,
  text: isText,
  "text or null": (value) => value === null || isText(value),
  object: isObject,
  integers: listOf(isInteger),
  texts: listOf(isText),
  biases: listOf(isBias),
};

const newer = (finding) => unchecked(`The receipt is newer than this release of the page: it has ${finding}.`);

// It and each object within it, with its table and the start of its fields' paths. Any may be malformed.
function* objectsOf(values, table, path = "") {
  yield [values, table, path];
  for (const [name, { fields }] of Object.entries(table)) {
    if (fields && isObject(values[name])) yield* objectsOf(values[name], fields, `${path}${name}.`);
  }
}

function refuseNewer(receipt) {
  for (const [name, newest] of [
    ["version", NEWEST_RECEIPT_VERSION],
    ["arithmetic", ARITHMETIC_VERSION],
  ]) {
    const found = receipt[name] ?? 1;
    if (!isInteger(found) || found < 1) throw invalid(`The receipt has a malformed "${name}".`);
    if (found > newest) throw newer(`${name} ${found}`);
  }
  for (const [values, table, path] of objectsOf(receipt, RECEIPT_FIELDS)) {
    for (const [name, value] of Object.entries(values)) {
      if (!Object.hasOwn(table, name)) throw newer(`the unknown field "${(path + name).slice(0, 60)}"`);
      const { choices } = table[name];
      if (choices && isText(value) && !Object.hasOwn(choices, value))
        throw newer(`the unknown ${path}${name} "${value.slice(0, 40)}"`);
    }
  }
}

// Returns the lowest version that holds them.
function checkFields(receipt) {
  let version = 1;
  for (const [values, table, path] of objectsOf(receipt, RECEIPT_FIELDS)) {
    for (const [name, { kind, since, absent, choices }] of Object.entries(table)) {
      const value = values[name];
      if (value === undefined && since === 1) throw invalid(`The receipt lacks the field "${path}${name}".`);
      if (value === undefined) continue;
      if (!KINDS[kind](value) || (choices && value === absent))
        throw invalid(`The receipt has a malformed "${path}${name}".`);
      version = Math.max(version, since, choices?.[value] ?? 1);
    }
  }
  return version;
}

// C checks the settings' limits. These are the values that would not reach it as they are, or cost much before.
function checkRanges({ settings, context = 1 }) {
  const isId = (token) => token >= 0 && token < LIMITS.MAX_VOCAB;
  const isWhole = (text) => text.isWellFormed();
  for (const [name, value] of Object.entries(settings)) {
    const { kind, low, high } = SETTING_RULES[name];
    const fits = {
      integer: () => value >= low && value <= high,
      integers: () => value.every(isId),
      biases: () => value.every(([token]) => isId(token)),
      text: () => isWhole(value),
      texts: () => value.length <= LIMITS.MAX_STOPS && value.every(isWhole),
    }[kind];
    if (fits && !fits()) throw invalid(`The receipt has a malformed "settings.${name}".`);
  }
  if (context < 1 || context > LIMITS.MAX_CONTEXT) throw invalid('The receipt has a malformed "context".');
}

function checkForm(receipt) {
  if (!isObject(receipt) || receipt.format !== RECEIPT_FORMAT)
    throw invalid(`This is not a receipt: it lacks "format": "${RECEIPT_FORMAT}".`);
  refuseNewer(receipt); // first, since a newer release may change all the rest
  const version = checkFields(receipt);
  if (receipt.version !== version)
    throw invalid(`The receipt has version ${receipt.version}, but the fields of version ${version}.`);
  checkRanges(receipt);
  const { tokens, chain, masks, settings } = receipt;
  if (!chain.every((link) => /^[0-9a-f]{64}$/.test(link))) throw invalid('The receipt has a malformed "chain".');
  if (chain.length !== tokens.length + 1)
    throw invalid(`The receipt has ${tokens.length} tokens, so it needs one more link, not ${chain.length} links.`);
  if (Boolean(masks) !== (CONSTRAINTS.some((name) => name in settings) || settings.thinking_budget > 0))
    throw invalid("A receipt must have masks if it has a constraint or a thinking budget, and not otherwise.");
}

function withDefaults(settings) {
  return Object.fromEntries(
    Object.entries(SETTING_RULES).map(([name, rule]) => [name, settings[name] ?? rule.default]),
  );
}

const fromBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

// Each token's mask of `size` bytes. No more is inflated than they need, so a bomb gets no further.
async function unpackMasks({ bits, order }, tokens, size) {
  try {
    const distinct = order.reduce((count, index) => (index < 0 || index > count ? NaN : Math.max(count, index + 1)), 0);
    if (order.length !== tokens || Number.isNaN(distinct)) throw new Error("they are too few, or out of order");
    const packed = new Blob([fromBase64(bits)]);
    const reader = packed.stream().pipeThrough(new DecompressionStream("deflate")).getReader();
    const pieces = [];
    let filled = 0;
    for (let piece; filled <= distinct * size && !(piece = await reader.read()).done; filled += piece.value.length)
      pieces.push(piece.value);
    if (filled !== distinct * size) throw new Error("they are too few, or too many");
    const all = new Uint8Array(await new Blob(pieces).arrayBuffer());
    return order.map((index) => all.subarray(index * size, (index + 1) * size));
  } catch (error) {
    if (error instanceof RangeError || error.name === "NotReadableError") throw outOfMemory();
    throw invalid(`The receipt's masks are malformed: ${error.message}.`);
  }
}
