// Tokens as text, by the rules in docs/receipts.md. The bytes are the export's; tokenizer.json says how they join.

const REPLACEMENT = "\ufffd";
const BYTE_TOKEN = /^<0x([0-9A-Fa-f]{2})>$/;
const SPACE = 32;

const utf8 = (text) => new TextEncoder().encode(text);
const newDecoder = (fatal = false) => new TextDecoder("utf-8", { fatal, ignoreBOM: true });
const withoutSpace = (bytes) => bytes.subarray(Number(bytes[0] === SPACE));

// Byte-level BPE writes a printable byte as itself, and the others, in order, from U+0100 on.
const BYTE_OF = new Map();
for (let byte = 0, others = 0; byte < 256; byte++) {
  const isPrintable = byte > SPACE && (byte < 0x7f || byte > 0xa0) && byte !== 0xad;
  BYTE_OF.set(String.fromCharCode(isPrintable ? byte : 0x100 + others++), byte);
}

// "bytes" for byte-level BPE, "pieces" for SentencePiece, "stripped pieces" if that drops an opening space, or null.
function styleOf(decoder) {
  const step = ({ type, pattern, content, start, stop }) => [type, pattern?.String, content, start, stop].join("");
  const steps = (decoder?.decoders ?? [decoder ?? {}]).map(step).join();
  const pieces = "Replace▁ ,ByteFallback,Fuse";
  return { ByteLevel: "bytes", [pieces]: "pieces", [`${pieces},Strip 10`]: "stripped pieces" }[steps] ?? null;
}

// The tokens that the tokenizer puts before any text, often a BOS.
function openingTokens(processor) {
  if (processor?.processors) return processor.processors.flatMap(openingTokens);
  const parts = processor?.single ?? [];
  const before = parts.slice(
    0,
    parts.findIndex((part) => part.Sequence),
  );
  return before.flatMap((part) => processor.special_tokens[part.SpecialToken.id].ids);
}

// Like a TextDecoder, but it gives a U+FFFD for each stray byte, as SentencePiece does.
class StrayByteDecoder {
  #held = [];

  decode(bytes) {
    if (!bytes) return REPLACEMENT.repeat(this.#held.splice(0).length);
    let text = "";
    for (const byte of bytes) {
      for (this.#held.push(byte); this.#held.length; text += REPLACEMENT, this.#held.shift()) {
        const character = strictly(this.#held, { stream: true });
        if (character === null) continue;
        if (character) [text, this.#held] = [text + character, []];
        break;
      }
    }
    return text;
  }
}

function strictly(bytes, options) {
  try {
    return newDecoder(true).decode(Uint8Array.from(bytes), options);
  } catch {
    return null;
  }
}

class Spelling {
  #engine;
  #style;
  #known; // the text of every token
  #pieces = new Map(); // by token, as tokenizer.json has them
  #normalized = new Set(); // added tokens, which the tokenizer may spell otherwise

  // `tokenizer` is null for a model that works on ids alone.
  constructor(engine, tokenizer, chatTemplate) {
    this.#engine = engine;
    this.#style = styleOf(tokenizer?.decoder);
    this.opening = openingTokens(tokenizer?.post_processor);
    this.chatTemplate = chatTemplate;
    this.hasText = Boolean(tokenizer);
    this.isExact = !tokenizer || Boolean(this.#style); // another decoder may have rules that bytes do not show
    this.controls = new Map(); // the tokens that give a conversation its structure, with their text

    const vocab = tokenizer?.model.vocab ?? {};
    const ids = new Map(Array.isArray(vocab) ? vocab.map(([piece], id) => [piece, id]) : Object.entries(vocab));
    for (const { content, special, normalized } of tokenizer?.added_tokens ?? []) {
      if (!ids.has(content)) ids.set(content, ids.size);
      if (normalized) this.#normalized.add(ids.get(content));
      // Some tokenizers do not flag their turn markers as special.
      if (special ? content.trim() : /^[<[].*[>\]]$/.test(content)) this.controls.set(ids.get(content), content);
    }
    for (const [piece, id] of ids) this.#pieces.set(id, piece);
    for (let token = ids.size; tokenizer && token < engine.vocab; token++) {
      const amended = this.#pieces.has(token) ? "" : newDecoder().decode(engine.tokenBytes(token));
      if (amended.trim()) this.controls.set(token, amended);
    }
    this.#known = new Set([...ids.keys(), ...this.controls.values()]);
    const patterns = [...this.controls.values()].map((text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
    this.controlPattern = new RegExp(`(${patterns.join("|") || "(?!)"})`);
  }

  get dropsOpeningSpace() {
    return this.#style === "stripped pieces";
  }

  hasToken(text) {
    return this.#known.has(text);
  }

  // Many models pad their vocabulary with tokens that spell nothing. So do amendments, where they do not apply.
  isSilent(token, amended) {
    return !this.#has(token, amended) || !this.#engine.tokenBytes(token).length;
  }

  // The export's spellings are derived, and only its own digest covers them. Most can be derived again here.
  checkSpellings(tokens) {
    for (const token of new Set(this.#style ? tokens : [])) {
      if (!this.#pieces.has(token) || this.#normalized.has(token)) continue;
      const own = this.#ownBytes(this.#pieces.get(token));
      const [within, opening] = [false, true].map((opensText) => this.#engine.tokenBytes(token, opensText).join());
      if (within !== own.join() || ![within, withoutSpace(own).join()].includes(opening))
        throw unchecked(`The model file spells token ${token} otherwise than its own tokenizer. Export it again.`);
    }
  }

  #ownBytes(piece) {
    if (this.#style === "bytes") {
      const bytes = Array.from(piece, (symbol) => BYTE_OF.get(symbol));
      return bytes.includes(undefined) ? utf8(piece) : Uint8Array.from(bytes);
    }
    const byte = BYTE_TOKEN.exec(piece);
    return byte ? Uint8Array.of(parseInt(byte[1], 16)) : utf8(piece.replaceAll("▁", " "));
  }

  #has(token, amended) {
    return this.#pieces.has(token) || (amended && this.#engine.tokenBytes(token).length > 0);
  }

  // What each token adds to a text, and then what an unfinished character leaves.
  pieces(tokens, { opensText = true, amended = true } = {}) {
    const decoder = this.#style === "bytes" ? newDecoder() : new StrayByteDecoder();
    const pieces = tokens.map((token) => {
      if (!this.#has(token, amended)) return "";
      let bytes = this.#engine.tokenBytes(token, opensText && (amended || !this.#style));
      if (opensText && !amended && this.#style === "stripped pieces") bytes = withoutSpace(bytes);
      opensText = false;
      return decoder.decode(bytes, { stream: true });
    });
    return [...pieces, decoder.decode()];
  }

  // The same for some tokens of a receipt's reply.
  replyPieces({ prompt, masks, reading }, tokens) {
    const amended = Boolean(reading?.amended);
    const followsText = () => !isSame(prompt, this.opening) && prompt.some((token) => this.#has(token, amended));
    return this.pieces(tokens, { amended, opensText: !(reading && (masks || (reading.continues && followsText()))) });
  }

  // A reply's whole text, and what each token adds to the text in which stop strings are looked for.
  read(receipt, tokens) {
    if (receipt.reading) {
      const pieces = this.replyPieces(receipt, tokens);
      return { whole: pieces.join(""), searched: pieces.slice(0, -1) };
    }
    return { whole: this.#firstDecoding(tokens), searched: this.#firstSearch(tokens) };
  }

  // In version 1, a run of byte tokens that is not all valid gives a U+FFFD for each.
  #firstDecoding(tokens) {
    if (!this.#style?.endsWith("pieces")) return this.pieces(tokens, { amended: false }).join("");
    let [text, run] = ["", []];
    const endRun = () => strictly(run) ?? REPLACEMENT.repeat(run.length);
    for (const token of tokens.filter((token) => this.#pieces.has(token))) {
      const bytes = this.#engine.tokenBytes(token);
      if (BYTE_TOKEN.test(this.#pieces.get(token))) run.push(...bytes);
      else [text, run] = [text + endRun() + newDecoder().decode(bytes), []];
    }
    text += endRun();
    return this.#style === "stripped pieces" ? text.replace(/^ /, "") : text;
  }

  // Version 1 looks only after a token that has text, is no byte token and leaves no U+FFFD at the end.
  #firstSearch(tokens) {
    let [searched, pending, last] = [[], [], []];
    return tokens.map((token) => {
      if (!this.#pieces.has(token)) return "";
      pending.push(token);
      last = [...last.slice(-3), token]; // enough for any character
      if (BYTE_TOKEN.test(this.#pieces.get(token)) || !this.#firstDecoding([token])) return "";
      if (this.#firstDecoding(last).endsWith(REPLACEMENT)) return "";
      const added = this.#firstDecoding([...searched, ...pending]).slice(this.#firstDecoding(searched).length);
      [searched, pending] = [pending, []];
      return added;
    });
  }
}
