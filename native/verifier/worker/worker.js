// The work runs here, so that the page stays responsive. A worker serves one model file.

const RESULTS_A_MESSAGE = 200;
let engine;
let lastRun = Promise.resolve();

// What `read` makes of the file in a box, or nothing if the box is empty or the file is of no use.
async function fromBox(box, file, read, post) {
  try {
    return file && (await read(file));
  } catch (error) {
    const fault = error instanceof DOMException ? unreadable(file) : error;
    if (!(fault instanceof WrongFile)) throw fault;
    post({ wrongFile: { box, message: fault.message, isMisplaced: fault.isMisplaced } });
  }
}

async function checkFiles({ resultsFile, modelFile }, post) {
  const results = await fromBox("results", resultsFile, resultsIn, post);
  const total = results?.reduce((count, { replies }) => count + replies.length, 0);
  if (results) post({ found: total });
  const opening = (share) => post({ progress: { stage: "Reading the model", share } });
  engine ??= await fromBox("model", modelFile, (file) => Engine.open(file, opening), post);
  if (engine) post({ model: { digest: engine.digest, exportDigest: engine.exportDigest } });
  if (!(results && engine)) return;
  let [unsent, done] = [[], 0];
  const progressOf = (position) => (share) => {
    post({
      results: unsent.splice(0),
      progress: { stage: "Running the model", share: (done + position + share) / total },
    });
  };
  for (const result of results) {
    if (unsent.length >= RESULTS_A_MESSAGE) progressOf(0)(0);
    const reports = await judge(engine, result, progressOf);
    [unsent, done] = [unsent.concat(reports), done + reports.length];
  }
  post({ results: unsent });
}

async function run({ number, ...files }) {
  const post = (report) => postMessage({ number, ...report });
  try {
    await checkFiles(files, post);
    post({ done: null });
  } catch (error) {
    engine = undefined; // it may have stopped halfway through a call
    post({ done: `It failed: ${error}` });
  }
}

onmessage = ({ data }) => (lastRun = lastRun.then(() => run(data)));
