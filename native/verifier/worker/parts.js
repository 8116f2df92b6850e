// Splitting a chat's whole reply into thinking, the answer and tool calls, as intattn/runtime/text/parts.py.

const [THINK, END_THINK, PYTHON_TAG] = ["<think>", "</think>", "<|python_tag|>"];
// Each form of calls, by the text that opens them. Llama's are known only by being the whole reply.
const CALL_FORMS = { tagged: "<tool_call>", llama: "", mistral: "[TOOL_CALLS]" };

const WHITE = String.raw`[\p{White_Space}\x1c-\x1f]`; // as Python has it
const [IS_WHITE, LEADING_WHITE] = [new RegExp(WHITE, "u"), new RegExp(`^${WHITE}+`, "u")];
const BETWEEN_CALLS = new RegExp(
  String.raw`(?:${WHITE}|;|</?tool_call>|\[TOOL_CALLS\]|\[ARGS\]|<\|python_tag\|>)*`,
  "uy",
);
const NAME_BEFORE_ARGUMENTS = new RegExp(
  String.raw`([\p{L}\p{N}_.\-]+)(?:\[CALL_ID\][\p{L}\p{N}_]*)?\[ARGS\]${WHITE}*`,
  "uy",
);

const stripStart = (text) => text.replace(LEADING_WHITE, "");

function stripEnd(text) {
  let end = text.length;
  while (end && IS_WHITE.test(text[end - 1])) end--;
  return text.slice(0, end);
}

function matchAt(pattern, text, start) {
  pattern.lastIndex = start;
  return pattern.exec(text);
}

function callFormOf(template) {
  if (template.includes(CALL_FORMS.mistral)) return "mistral";
  const isLlamas = template.includes("<|start_header_id|>") && template.includes('"parameters": ');
  return isLlamas && !template.includes("<function=") && !template.includes(CALL_FORMS.tagged) ? "llama" : "tagged";
}

// The object or list that starts there, and where it ends; or null.
function jsonAt(text, start) {
  const marks = new RegExp(String.raw`${JSON_STRING}|([{[])|([\]}])`, "g");
  let [end, depth] = [start, 0];
  do {
    const mark = matchAt(marks, text, end);
    if (!mark) return null;
    [end, depth] = [marks.lastIndex, depth + Boolean(mark[1]) - Boolean(mark[2])];
  } while (depth > 0);
  try {
    let isFinite = true;
    const value = JSON.parse(text.slice(start, end), (_, member, context) => {
      isFinite &&= member !== Infinity && member !== -Infinity;
      return exactly(member, context);
    });
    return isFinite ? { value, end } : null;
  } catch (error) {
    if (error instanceof SyntaxError) return null;
    throw error;
  }
}

function asCall(item, names) {
  if (!isObject(item) || !names.has(item.name)) return null;
  const given = "arguments" in item ? item.arguments : "parameters" in item ? item.parameters : {};
  return isObject(given) ? { name: item.name, arguments: given } : null;
}

// The calls of these tools with which the text starts, in any of the forms, and the text after them.
function readCalls(text, names) {
  const calls = [];
  for (let end = 0; ;) {
    const start = end + matchAt(BETWEEN_CALLS, text, end)[0].length;
    const named = matchAt(NAME_BEFORE_ARGUMENTS, text, start);
    const json = jsonAt(text, start + (named?.[0].length ?? 0));
    const items = named ? [{ name: named[1], arguments: json?.value }] : [json?.value].flat();
    const found = items.map((item) => asCall(item, names));
    if (!found.length || found.includes(null)) return { calls, rest: calls.length ? text.slice(start) : text };
    calls.push(...found);
    end = json.end;
  }
}

// `reasoning` is null where the reply has not thought.
function splitThinking(text, { mayThink, isThinking }) {
  if (!isThinking && !(mayThink && stripStart(text).startsWith(THINK))) return { reasoning: null, rest: text };
  const thought = stripStart(isThinking ? text : stripStart(text).slice(THINK.length));
  const end = thought.indexOf(END_THINK);
  if (end < 0) return { reasoning: stripEnd(thought), rest: "" };
  return { reasoning: stripEnd(thought.slice(0, end)), rest: stripStart(thought.slice(end + END_THINK.length)) };
}

function splitCalls(text, { form, names, bareCalls }) {
  const markers = form === "llama" ? ["{", PYTHON_TAG] : bareCalls ? ["{"] : [];
  const opensWithCall = markers.some((marker) => stripStart(text).startsWith(marker));
  const start = opensWithCall ? 0 : CALL_FORMS[form] ? text.indexOf(CALL_FORMS[form]) : -1;
  if (start < 0) return { answer: text, calls: [] };
  const before = stripEnd(text.slice(0, start));
  const { calls, rest } = readCalls(text.slice(before.length), names);
  return { answer: before + (calls.length && rest && before ? "\n" : "") + rest, calls };
}

// Under an empty layout, all of the text is the answer.
function partsOf(text, layout) {
  const { reasoning, rest } = splitThinking(text, layout);
  return { reasoning, ...splitCalls(rest, layout) };
}
