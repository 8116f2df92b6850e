// What the verdicts rest on. The page runs on an export's derived tensors, so only its export digest can confirm it.

const ASK_THE_OWNER = "Ask the model's owner for its export digest, which “intattn export” prints after “export”.";

const TRUST = {
  confirmed: {
    note: "It matches the model file.",
    basis: "The model file has the export digest that you gave, which covers all that this page relied on.",
  },
  absent: {
    note: "",
    basis:
      "Nothing has confirmed that the file in box 2 is the model that you mean, and an altered file can make any " +
      "reply pass. If you did not export it yourself, put an export digest that you trust in box 3.",
  },
  partial: {
    note: `This is a model digest, which does not cover all of the file. ${ASK_THE_OWNER}`,
    doubt:
      "The digest that you gave is a model digest. It does not cover the file's spellings of tokens or its derived " +
      `constants, and whoever alters those can make a false reply pass. ${ASK_THE_OWNER}`,
  },
  other: {
    note:
      "It is not this file's export digest: the file is another model or was altered, or this is another kind of " +
      `digest. ${ASK_THE_OWNER}`,
    doubt: "The model file does not have the digest that you gave, so nothing that it gives can be relied on.",
  },
  malformed: {
    note: "An export digest has 64 characters, from 0 to 9 and a to f.",
    doubt: "Box 3 does not hold a digest. Correct it, or leave it empty.",
  },
};

function trustIn(model, typed) {
  const digest = typed.trim().toLowerCase();
  if (!digest) return "absent";
  if (!/^[0-9a-f]{64}$/.test(digest)) return "malformed";
  if (!model) return "absent";
  return digest === model.exportDigest ? "confirmed" : digest === model.digest ? "partial" : "other";
}

// Doubt about the model file undoes a valid verdict. A file that is known to be another may also fail a true result.
function judged(result, trust) {
  const { doubt } = TRUST[trust];
  if (!doubt || !(result.verdict === "valid" || (trust === "other" && result.restsOnModel))) return result;
  const found = result.verdict === "valid" ? "It holds under this file." : `Under this file: ${result.message}`;
  return { ...result, verdict: "unchecked", message: `${doubt} ${found}` };
}

function verdictName(verdict, trust) {
  if (verdict === "valid") return trust === "confirmed" ? "Valid" : "Valid for this model file";
  return verdict === "invalid" ? "Invalid" : "Not fully checked";
}
