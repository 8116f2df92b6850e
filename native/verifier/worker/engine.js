// A model inside the WebAssembly module, which bridge.c describes.

const READ_AHEAD = 2 ** 22; // each read of a file costs a message to the browser
const NOT_IMPLEMENTED = 52; // WASI's errno

const settingsOfKind = (kind) => Object.keys(SETTING_RULES).filter((name) => SETTING_RULES[name].kind === kind);

class Engine {
  static #module;

  static async open(file, progress) {
    await checkModelKind(file);
    const engine = new Engine();
    Engine.#module ??= await WebAssembly.compile(fromBase64(MODULE_IN_BASE64));
    const imports = {
      page: { read: engine.#reader(file, progress) },
      wasi_snapshot_preview1: new Proxy({}, { get: () => () => NOT_IMPLEMENTED }),
    };
    const c = (engine.c = (await WebAssembly.instantiate(Engine.#module, imports)).exports);
    c._initialize();
    const status = c.open_model(BigInt(file.size));
    if (status) throw new WrongFile(`${file.name} cannot be opened: ${engine.#fault(status)}`);
    Object.assign(engine, {
      digest: engine.text(c.model_digest()),
      exportDigest: engine.text(c.export_digest()),
      weights: engine.text(c.weights()),
      precision: engine.text(c.precision()),
      vocab: c.vocab(),
      context: Number(c.context()),
    });
    engine.spelling = await spellingOf(engine, file);
    return engine;
  }

  #held = [];

  #reader(file, progress) {
    const read = (start, size) =>
      new Uint8Array(new FileReaderSync().readAsArrayBuffer(file.slice(start, start + size)));
    let [start, window, done] = [0, new Uint8Array(), 0];
    return (wideOffset, buffer, count) => {
      const offset = Number(wideOffset);
      if (count < 2 ** 16) {
        // Small tensors lie apart from the matrices, and must not displace the window.
        this.bytes(buffer, count).set(read(offset, count));
        return 0;
      }
      if (offset < start || offset + count > start + window.length) {
        [start, window] = [offset, read(offset, Math.max(count, READ_AHEAD))];
        progress(done / file.size);
      }
      this.bytes(buffer, count).set(window.subarray(offset - start, offset - start + count));
      done += count;
      return 0;
    };
  }

  #fault(status) {
    if (this.c.is_not_exported(status))
      return `it is a converted model, not an exported language model. ${EXPORT_REMEDY}`;
    const remedy = this.c.is_damage(status) ? " Get it or export it again." : "";
    return `${this.text(this.c.message(status))}.${remedy}`;
  }

  // A view, which lasts until the memory next grows.
  bytes(address, size) {
    return new Uint8Array(this.c.memory.buffer, address >>> 0, size);
  }

  text(address) {
    const rest = this.bytes(address);
    return new TextDecoder().decode(rest.subarray(0, rest.indexOf(0)));
  }

  tokenBytes(token, opensText = false) {
    const both = this.c.token_bytes(token, opensText);
    return this.bytes(Number(both & 0xffffffffn), Number(both >> 32n)).slice();
  }

  // Room that lasts until the next reply starts.
  reserve(size) {
    const address = this.c.reserve(size) >>> 0;
    if (!address) throw outOfMemory();
    this.#held.push(address);
    return address;
  }

  put(array, address = this.reserve(array.byteLength)) {
    this.bytes(address, array.byteLength).set(new Uint8Array(array.buffer, array.byteOffset, array.byteLength));
    return address;
  }

  check(status, subject, details) {
    if (!status) return;
    const refusal = this.c.is_out_of_memory(status) ? unchecked : invalid;
    throw refusal(`${subject}: ${this.text(this.c.message(status))}.`, details);
  }

  // Returns the address of the prompt, which the reply's tokens follow.
  startReply({ settings: stored, context = 0, prompt, tokens }) {
    const settings = withDefaults(stored);
    this.#held.splice(0).forEach(this.c.give_back);
    const biases = settings.logit_bias;
    const packed = new DataView(new ArrayBuffer(16 * biases.length));
    biases.forEach(([token, nats], index) => {
      packed.setInt32(16 * index, token, true);
      packed.setFloat64(16 * index + 8, Number(nats), true);
    });
    const ids = this.put(Int32Array.from([...prompt, ...tokens]));
    const status = this.c.start_reply(
      this.put(BigUint64Array.from(settingsOfKind("integer"), (name) => BigInt(settings[name]))),
      this.put(Float64Array.from(settingsOfKind("real"), (name) => Number(settings[name]))),
      BigInt(context),
      this.put(Int32Array.from(settings.stop_tokens)),
      settings.stop_tokens.length,
      this.put(packed),
      biases.length,
      this.#putTexts(settings.stop),
      settings.stop.length,
      this.#putTexts([...CONSTRAINTS, ...TAGS].map((name) => settings[name])),
      ids,
      prompt.length,
    );
    this.check(status, "The receipt's prompt, context or settings are not valid");
    return ids;
  }

  // Keeps as many of the last reply's tokens as these start with, up to `most`, and returns their number.
  keepStart(ids, most, total) {
    const kept = this.c.keep_start(ids, most, total);
    this.check(Math.max(-kept, 0), "The model cannot run the receipt");
    return kept;
  }

  #putTexts(texts) {
    const encoded = texts.map((text) => (text === null ? null : utf8(text)));
    return this.put(Uint32Array.from(encoded.flatMap((utf8) => (utf8 ? [this.put(utf8), utf8.length] : [0, 0]))));
  }

  // In hex. `name` is "sha256" or "blake3".
  hash(name, text) {
    const bytes = utf8(text);
    return this.text(this.c[`${name}_of`](this.put(bytes), bytes.length));
  }

  get link() {
    return this.text(this.c.link_digest());
  }

  // "stop", "length", or "" while the reply goes on.
  get ending() {
    return this.text(this.c.ending());
  }
}
