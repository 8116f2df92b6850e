// A model inside the WebAssembly module, which bridge.c describes.

const READ_AHEAD = 2 ** 22; // each read of a file costs a message to the browser
const NOT_IMPLEMENTED = 52; // WASI's errno

class Engine {
  static async open(file, progress) {
    const engine = new Engine();
    const code = Uint8Array.from(atob(MODULE_IN_BASE64), (character) => character.charCodeAt(0));
    const imports = {
      page: { read: engine.#reader(file, progress) },
      wasi_snapshot_preview1: new Proxy({}, { get: () => () => NOT_IMPLEMENTED }),
    };
    const c = (engine.c = (await WebAssembly.instantiate(code, imports)).instance.exports);
    c._initialize();
    const status = c.open_model(BigInt(file.size));
    if (status) throw unchecked(`${file.name} cannot be opened: ${engine.text(c.message(status))}.`);
    return Object.assign(engine, {
      digest: engine.text(c.model_digest()),
      exportDigest: engine.text(c.export_digest()),
      weights: engine.text(c.weights()),
      vocab: c.vocab(),
      context: Number(c.context()),
      isAmended: await hasAmendments(file),
    });
  }

  #held = [];

  #reader(file, progress) {
    const read = (start, size) => new Uint8Array(new FileReaderSync().readAsArrayBuffer(file.slice(start, start + size)));
    let [start, window, done] = [0, new Uint8Array(), 0];
    return (wideOffset, buffer, count) => {
      const offset = Number(wideOffset);
      if (count < 2 ** 16) { // small tensors lie apart from the matrices, and must not displace the window
        this.bytes(buffer, count).set(read(offset, count));
        return 0;
      }
      if (offset < start || offset + count > start + window.length) {
        [start, window] = [offset, read(offset, Math.max(count, READ_AHEAD))];
        progress(done, file.size);
      }
      this.bytes(buffer, count).set(window.subarray(offset - start, offset - start + count));
      done += count;
      return 0;
    };
  }

  // A view, which lasts until the memory next grows.
  bytes(address, size) {
    return new Uint8Array(this.c.memory.buffer, address >>> 0, size);
  }

  text(address) {
    const rest = this.bytes(address);
    return new TextDecoder().decode(rest.subarray(0, rest.indexOf(0)));
  }

  tokenBytes(token, opensText) {
    const both = this.c.token_bytes(token, opensText);
    return this.bytes(Number(both & 0xffffffffn), Number(both >> 32n)).slice();
  }

  // Room that lasts until the next reply starts.
  reserve(size) {
    const address = this.c.reserve(size) >>> 0;
    if (!address) throw unchecked("This page has too little memory for the receipt.");
    this.#held.push(address);
    return address;
  }

  put(array, address = this.reserve(array.byteLength)) {
    this.bytes(address, array.byteLength).set(new Uint8Array(array.buffer, array.byteOffset, array.byteLength));
    return address;
  }

  check(status, subject, index) {
    if (!status) return;
    const refusal = this.c.is_out_of_memory(status) ? unchecked : invalid;
    throw refusal(`${subject}: ${this.text(this.c.message(status))}.`, index);
  }

  // Returns the address of the prompt, which the reply's tokens follow.
  startReply({ settings, context = 0, prompt, tokens }) {
    this.#held.splice(0).forEach(this.c.give_back);
    const biases = settings.logit_bias ?? [];
    const packed = new DataView(new ArrayBuffer(16 * biases.length));
    biases.forEach(([token, nats], index) => {
      packed.setInt32(16 * index, token, true);
      packed.setFloat64(16 * index + 8, nats, true);
    });
    const ids = this.put(Int32Array.from([...prompt, ...tokens]));
    const status = this.c.start_reply(
      this.put(BigUint64Array.from(WHOLE_SETTINGS, (name) => BigInt(settings[name]))),
      this.put(Float64Array.from(REAL_SETTINGS, (name) => settings[name] ?? 0)),
      BigInt(context),
      this.put(Int32Array.from(settings.stop_tokens)), settings.stop_tokens.length,
      this.put(packed), biases.length,
      this.#putTexts(settings.stop), settings.stop.length,
      this.#putTexts(CONSTRAINTS.map((name) => settings[name])),
      ids, prompt.length, tokens.length,
    );
    this.check(status, "The receipt's prompt, context or settings are not valid");
    return ids;
  }

  #putTexts(texts) {
    const encoded = texts.map((text) => (text === undefined ? null : new TextEncoder().encode(text)));
    return this.put(Uint32Array.from(encoded.flatMap((utf8) => (utf8 ? [this.put(utf8), utf8.length] : [0, 0]))));
  }

  get link() {
    return this.text(this.c.link_digest());
  }

  // "stop", "length", or "" while the reply goes on.
  get ending() {
    return this.text(this.c.ending());
  }
}

// Of a file that has opened, so its header is sound.
async function hasAmendments(file) {
  const size = new DataView(await file.slice(0, 8).arrayBuffer()).getUint32(0, true);
  const header = JSON.parse(await file.slice(8, 8 + size).text());
  return "text_amendments" in JSON.parse(header.__metadata__.intattn);
}
