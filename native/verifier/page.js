// Hands the files to the worker, and shows what it reports. Text only ever goes into text nodes.

const byId = (id) => document.getElementById(id);
const workerAddress = URL.createObjectURL(new Blob([byId("worker").textContent], { type: "text/javascript" }));
const TITLES = { valid: "Valid", invalid: "Invalid", unchecked: "Not fully checked", working: "Checking…" };
const MAX_LISTED = 10000;
let worker, isBusy, claim;

// Control characters, and those that reorder text, could hide or disguise a part of it.
function visible(text) {
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, escape);
}

function show(id, text) {
  byId(id).textContent = visible(text);
}

function showVerdict(verdict, message) {
  byId("outcome").dataset.verdict = verdict;
  byId("progress").hidden = verdict !== "working";
  show("verdict", TITLES[verdict]);
  show("reason", message);
}

function showReply(faultyIndex) {
  const { reply, receipt } = claim;
  const pieces = reply.some(Boolean) ? reply : receipt.tokens.map((token) => `${token} `); // a model with no tokenizer
  const at = faultyIndex ?? pieces.length;
  const mark = Object.assign(document.createElement("mark"), { textContent: visible(pieces[at] || "∎") });
  const [before, after] = [pieces.slice(0, at), pieces.slice(at + 1)].map((part) => visible(part.join("")));
  byId("reply").replaceChildren(before, faultyIndex === null ? "" : mark, after);
}

const REPORTS = {
  found({ places, choice, isInResult }) {
    const options = places.slice(0, MAX_LISTED).map((place, index) => new Option(visible(place), index));
    byId("choice").replaceChildren(...options);
    byId("choice").value = choice;
    byId("choosing").hidden = places.length < 2;
    show("count", `The file holds ${places.length} receipts. The verdict is for this one alone`);
    byId("around").hidden = !isInResult;
  },
  model({ digest, exportDigest, weights }) {
    show("model-digest", `${digest} (${weights})`);
    show("export-digest", exportDigest);
    byId("model").hidden = false;
  },
  claim(reported) {
    const { prompt, receipt } = (claim = reported);
    const setting = ([name, value]) => `${name} ${typeof value === "bigint" ? value : JSON.stringify(value)}`;
    show("prompt", prompt || receipt.prompt.join(" "));
    show("settings", Object.entries(receipt.settings).map(setting).join(", "));
    show("reply-digest", receipt.chain.at(-1));
    showReply(null);
    byId("claim").hidden = false;
  },
  progress({ stage, done, total }) {
    Object.assign(byId("progress"), { max: total, value: done });
    show("reason", `${stage}: ${Math.floor((100 * done) / total)}%`);
  },
  result({ verdict, message, index }) {
    isBusy = false;
    showVerdict(verdict, message);
    if (claim) showReply(index);
  },
};

function check(choice, isNewModel = false) {
  const [modelFile, receiptFile] = ["model-file", "receipt-file"].map((id) => byId(id).files[0]);
  if (isBusy || isNewModel) worker = void worker?.terminate();
  for (const id of ["model", "claim", "around", "choosing"]) byId(id).hidden = true;
  claim = null;
  isBusy = Boolean(modelFile && receiptFile);
  byId("outcome").hidden = !isBusy;
  if (!isBusy) return;
  showVerdict("working", "Reading the receipt");
  byId("progress").removeAttribute("value");
  const own = (worker ??= new Worker(workerAddress));
  const report = (data) => own === worker && Object.entries(data).forEach(([kind, value]) => REPORTS[kind](value));
  own.onmessage = ({ data }) => report(data);
  own.onerror = ({ message }) => report({ result: { verdict: "unchecked", message: `The check failed: ${message}` } });
  own.postMessage({ modelFile, receiptFile, choice });
}

byId("model-file").onchange = () => check(0, true);
byId("receipt-file").onchange = () => check(0);
byId("choice").onchange = () => check(Number(byId("choice").value));
check(0); // a browser may keep the files over a reload
