// Hands the two files to the worker, and sums up what it reports.

const VERDICTS = ["invalid", "unchecked", "valid"]; // the worst first
const workerAddress = URL.createObjectURL(new Blob([byId("worker").textContent], { type: "text/javascript" }));
const list = new ResultList();
const files = {}; // `results` and `model` as they were chosen, and the former's `snapshot` and its `time`
let worker, model, run;

const trust = () => trustIn(model, byId("digest").value);

// ---- The boxes ----

function note(box, state, text, isMisplaced = false) {
  Object.assign(byId(`${box}-box`).dataset, { state, misplaced: isMisplaced });
  show(`${box}-note`, text);
  byId("swap").hidden = !document.querySelector("[data-misplaced=true]");
}

function showTrust() {
  const { note: text, doubt } = TRUST[trust()];
  note("digest", doubt ? "wrong" : text ? "ready" : "", text);
  byId("digest").ariaInvalid = String(Boolean(doubt));
  if (model) {
    const standing = trust() === "confirmed" ? "which is the one that you trust" : "which nothing has confirmed";
    note("model", "ready", `It is an exported model. Its export digest, ${standing}, is ${model.exportDigest}.`);
  }
  run.counts = { invalid: 0, unchecked: 0, valid: 0 };
  count(run.results);
  list.show(run.results, trust(), run.total);
  showOutcome();
}

// ---- The total ----

function count(results) {
  const now = trust();
  for (const result of results) run.counts[judged(result, now).verdict]++;
}

function title(verdict) {
  const { counts, total } = run;
  const name = verdictName(verdict, trust());
  if (total === 1) return name;
  const [some, all] = [counts[verdict], total].map(inDigits);
  const subject = some === all ? `All ${all} are` : `${some} of ${all} ${some === "1" ? "is" : "are"}`;
  return `${subject} ${name.toLowerCase()}`;
}

function totals() {
  const left = run.total - run.results.length;
  const parts = VERDICTS.toReversed().map(
    (verdict) => `${inDigits(run.counts[verdict])} ${verdictName(verdict, trust())}`,
  );
  if (left) parts.push(`${inDigits(left)} not yet checked`);
  return `${counted(run.total, "result")}: ${parts.join(", ").toLowerCase()}.`;
}

// The state of the whole file, its title, and what the title rests on.
function outcome() {
  const wrong = document.querySelector(".file[data-state=wrong] h2");
  if (wrong)
    return ["none", "Nothing was checked", `The file in “${wrong.textContent}” cannot be used. That box says why.`];
  if (run.isBusy) return ["working", "Checking…", ""];
  if (run.failure) return [run.counts.invalid ? "invalid" : "unchecked", "The check did not finish", run.failure];
  const verdict = VERDICTS.find((verdict) => run.counts[verdict]);
  const { basis, doubt } = TRUST[trust()];
  return [verdict, title(verdict), doubt ?? (run.counts.valid ? basis : "")];
}

function showOutcome() {
  const isWanted = run.hasBoth || run.failure;
  byId("outcome").hidden = !isWanted;
  const [state, heading, basis] = isWanted ? outcome() : ["none", "", ""];
  Object.assign(byId("outcome").dataset, { verdict: state, trust: trust() });
  byId("results").dataset.trust = trust();
  if (byId("verdict").textContent !== heading) show("verdict", heading); // a screen reader speaks each change
  show("basis", basis);
  show("totals", run.total > 1 && state !== "none" ? totals() : "");
  byId("working").hidden = state !== "working";
  byId("listing").hidden = !run.results.length;
}

// ---- The worker ----

const REPORTS = {
  found(total) {
    run.total = total;
    const time = files.time.toLocaleTimeString();
    note("results", "ready", `It held ${counted(total, "result")} when it was read, at ${time}.`);
    showTrust();
  },
  model(facts) {
    model = facts;
    showTrust();
  },
  wrongFile({ box, message, isMisplaced }) {
    note(box, "wrong", message, isMisplaced);
  },
  progress({ stage, share }) {
    byId("progress").value = share;
    show("stage", `${stage}: ${Math.floor(100 * share)}%`);
  },
  results(results) {
    for (const result of results) run.results.push(result);
    count(results);
    list.update();
  },
  done(failure) {
    Object.assign(run, { isBusy: false, failure });
    if (failure && !model) note("model", "", "");
    noticeChange();
  },
};

function report(data) {
  for (const [kind, value] of Object.entries(data)) REPORTS[kind](value);
  showOutcome();
}

// A worker keeps the first model that opens, and hears nothing while it works. In either case it may have to go.
async function restart(isNewModel) {
  if ((isNewModel && model) || (run?.isBusy && (isNewModel || run.hasBoth)))
    [worker, model] = [void worker?.terminate(), undefined];
  if (!model) note("model", "", files.model ? "Reading it…" : "");
  note("results", "", files.results ? "Reading it…" : "");
  run = {
    number: (run?.number ?? 0) + 1,
    results: [],
    total: 0,
    isBusy: true,
    hasBoth: Boolean(files.results && files.model),
  };
  byId("progress").removeAttribute("value");
  byId("changed").hidden = true;
  show("stage", "Reading the files");
  showTrust();
  const [own, resultsFile] = [run, await files.snapshot];
  if (own !== run || !run.isBusy) return;
  worker ??= new Worker(workerAddress);
  worker.onmessage = ({ data: { number, ...data } }) => number === run.number && report(data);
  worker.onerror = ({ message }) => halt(`It failed: ${message}`);
  worker.postMessage({ number: run.number, resultsFile, modelFile: files.model });
}

function halt(reason) {
  if (worker) worker.onmessage = null;
  worker = void worker?.terminate();
  report({ done: reason });
}

// ---- Choosing files ----

// A browser cannot read a file that has changed since it was chosen, as a growing log does. So it is read at once.
async function snapshotOf(file) {
  const snapshot = { name: file.name, size: file.size };
  try {
    snapshot.isModel = ["intattn", "checkpoint"].includes(await kindOf(file));
    if (!snapshot.isModel && file.size <= LIMITS.MAX_FILE_BYTES) snapshot.bytes = await file.arrayBuffer();
  } catch {
    // With no bytes, the worker says that it cannot be read.
  }
  return snapshot;
}

function choose() {
  const [results, model] = ["results-file", "model-file"].map((id) => byId(id).files[0]);
  const [areNewResults, isNewModel] = [results !== files.results, model !== files.model];
  Object.assign(files, { results, model });
  if (areNewResults) Object.assign(files, { snapshot: results && snapshotOf(results), time: new Date() });
  if (areNewResults || isNewModel) restart(isNewModel);
}

async function noticeChange() {
  const { results } = files;
  const [reading] = await Promise.allSettled([results?.slice(0, 1).arrayBuffer()]);
  if (results === files.results) byId("changed").hidden = reading.status === "fulfilled";
}

for (const id of ["results-file", "model-file"]) {
  // Choosing the same name again gives a new File, but Chromium calls that "cancel".
  for (const event of ["change", "cancel"]) byId(id).addEventListener(event, choose);
}
byId("digest").oninput = showTrust;
byId("stop").onclick = () => {
  halt("You stopped it. Choose the results again to start afresh.");
  byId("outcome").focus();
};
byId("swap").onclick = () => {
  const [results, model] = [byId("results-file"), byId("model-file")];
  const copied = ({ files: [file] }) => {
    const transfer = new DataTransfer();
    if (file) transfer.items.add(file);
    return transfer.files;
  };
  [results.files, model.files] = [copied(model), copied(results)];
  results.focus();
  choose();
};
addEventListener("focus", noticeChange);
addEventListener("pageshow", () => {
  choose(); // after Back, the browser has filled the boxes again
  noticeChange();
});
restart(true);
