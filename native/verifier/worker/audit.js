// From a result to the verdict on each of its replies, as intattn/runtime/audit/checker.py.

class Audit {
  #engine;
  #found;
  #shown;
  #stage = "form"; // then "model", and "text" once its tokens can be spelled
  #refusal = null;
  #notChecked = [];
  proof = null; // the receipt and its log-probabilities, once its tokens and text hold

  constructor(engine, found) {
    [this.#engine, this.#found] = [engine, found];
  }

  async replay(progress) {
    const [engine, { receipt }] = [this.#engine, this.#found];
    try {
      if (receipt instanceof Refusal) throw receipt;
      checkForm(receipt);
      this.#stage = "model";
      checkModel(engine, receipt);
      checkIds(engine, receipt);
      engine.spelling.checkSpellings([...receipt.prompt, ...receipt.tokens]);
      this.#stage = "text";
      this.#shown = new Shown(this.#found);
      const scores = await checkTokens(engine, receipt, this.#shown, progress);
      checkEnd(engine, receipt);
      this.proof = { receipt, ...scores };
    } catch (error) {
      this.#keep(error);
    }
  }

  // A choice has the rest of its answer, its position in it, and the true usage if that is known.
  conclude(envelope, position, usage) {
    if (!this.proof) return;
    const [engine, { receipt }] = [this.#engine, this.proof];
    try {
      const ofReply = checkClaims(engine, this.#shown, this.proof, envelope ? position : null);
      const ofEnvelope = envelope ? checkEnvelope(engine, envelope, this.#shown, usage) : [];
      this.#notChecked = [...new Set([...unprovenFields(receipt), ...ofReply, ...ofEnvelope])].sort();
      checkMasks(receipt);
    } catch (error) {
      this.#keep(error);
    }
  }

  // Only a Refusal speaks against a receipt. A RangeError is a lack of stack or memory.
  #keep(error) {
    if (!(error instanceof Refusal || error instanceof RangeError)) throw error;
    this.#refusal =
      error instanceof Refusal ? error : unchecked(`It is too large or too deeply nested: ${error.message}.`);
  }

  // What the page is told.
  report(envelope) {
    const { place, receipt, holder } = this.#found;
    const {
      verdict,
      message,
      difference,
      index = null,
    } = this.#refusal ?? {
      verdict: "valid",
      message: "The model gives exactly this reply to this prompt, with these settings.",
    };
    const id = holder.id ?? envelope?.id;
    return {
      ...{ place, verdict, message, difference, notChecked: this.#notChecked, restsOnModel: this.#stage !== "form" },
      id: isText(id) || isReal(id) ? String(id) : undefined,
      ...(this.#stage !== "form" && receiptFacts(receipt)),
      ...(this.#stage === "text" && spelledFacts(this.#engine.spelling, receipt, index)),
    };
  }
}

// `progressOf` takes a reply's position, and gives what takes the share of it that is done.
async function judge(engine, { replies, envelope }, progressOf) {
  const audits = replies.map((found) => new Audit(engine, found));
  for (const [position, audit] of audits.entries()) await audit.replay(progressOf(position));
  const isWhole = replies.every(({ holder }, position) => audits[position].proof && isSame(holder.index, position));
  const usage = isWhole ? choicesUsage(replies.map(({ receipt }) => receipt)) : null;
  audits.forEach((audit, position) => audit.conclude(envelope, position, usage));
  return audits.map((audit) => audit.report(envelope));
}
