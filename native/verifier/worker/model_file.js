// What the page reads of a model file itself: its kind, and the tokenizer that its digests cover.

const EXPORT_REMEDY = "“intattn export FILE --model MODEL” writes the file that goes here.";

const textAt = (file, start, end) => file.slice(start, end).text();

async function checkModelKind(file) {
  if (!file.size) throw new WrongFile(`${file.name} is empty. ${EXPORT_REMEDY}`);
  const kind = await kindOf(file);
  if (kind === "json") throw new WrongFile(`${file.name} is JSON, not a model. Results go in box 1.`, true);
  if (kind === "checkpoint")
    throw new WrongFile(`${file.name} is a checkpoint for other programs, not an exported model. ${EXPORT_REMEDY}`);
  if (!kind) throw new WrongFile(`${file.name} is not a model. ${EXPORT_REMEDY}`);
}

// Of a file that has opened. The parser refuses repeated keys, so these are the bytes that the digests cover.
async function spellingOf(engine, file) {
  const start = 8 + new DataView(await file.slice(0, 8).arrayBuffer()).getUint32(0, true);
  try {
    const [from, to] = parsed(await textAt(file, 8, start)).text.data_offsets;
    const text = await textAt(file, start + from, start + to);
    const lineEnd = text.indexOf("\n");
    const { tokenizer_json: hasTokenizer, chat_template: template } = JSON.parse(text.slice(0, lineEnd));
    return new Spelling(engine, hasTokenizer ? JSON.parse(text.slice(lineEnd + 1)) : null, template ?? "");
  } catch (error) {
    throw error instanceof DOMException
      ? error
      : new WrongFile(`${file.name} has no valid tokenizer: ${error.message}`);
  }
}
