// The work runs here, so that the page stays responsive. A worker serves one model file.

let engine;

const progressOf = (stage) => (done, total) => postMessage({ progress: { stage, done, total } });

async function verify({ modelFile, receiptFile, choice }) {
  const found = findReceipts(receiptFile);
  postMessage({ found: { places: found.map(({ place }) => place), choice, isInResult: found[choice].isInResult } });
  const receipt = found[choice].get();
  checkForm(receipt);
  engine ??= await Engine.open(modelFile, progressOf("Reading the model"));
  postMessage({ model: { digest: engine.digest, exportDigest: engine.exportDigest, weights: engine.weights } });
  checkModel(engine, receipt);
  const spelled = spellReceipt(engine, receipt);
  postMessage({ claim: { ...spelled, receipt } });
  await checkReceipt(engine, receipt, spelled.reply, progressOf("Running the model"));
  return `This model gives exactly these ${receipt.tokens.length} tokens for this prompt and these settings.`;
}

onmessage = async ({ data }) => {
  try {
    postMessage({ result: { verdict: "valid", message: await verify(data), index: null } });
  } catch (error) {
    if (!(error instanceof Refusal)) engine = undefined; // it may have stopped halfway through a call
    const { verdict, message, index } = error instanceof Refusal ? error : unchecked(`The check failed: ${error}`);
    postMessage({ result: { verdict, message, index } });
  }
};
