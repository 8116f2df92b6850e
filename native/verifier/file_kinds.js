// Telling a model from results by a file's first bytes, for the page and its worker alike.

// "intattn" or "checkpoint" for a model, "json" for results, or else null.
async function kindOf(file) {
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, 64).arrayBuffer()));
  if (start.startsWith('{"__metadata__":{"intattn":', 8)) return "intattn";
  if (/^(.{4}\0{4}\{|GGUF|PK\x03\x04)/s.test(start)) return "checkpoint";
  return /^(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*([{[]|data:|event:)/.test(start.replaceAll("\0", "")) ? "json" : null;
}
