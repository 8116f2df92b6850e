// Runs a WebAssembly build's program, with this machine's files: node run-wasi.mjs PROGRAM ARGUMENT...
import { readFileSync } from "node:fs";
import { setFlagsFromString } from "node:v8";

setFlagsFromString("--no-turbo-fast-api-calls"); // with them, some versions of Node crash in WASI calls
process.removeAllListeners("warning"); // that WASI is experimental
const { WASI } = await import("node:wasi");

const args = process.argv.slice(2);
const env = { INTATTN_TIER: process.env.INTATTN_TIER ?? "" };
const wasi = new WASI({ version: "preview1", args, env, preopens: { "/": "/" }, returnOnExit: true });
const { instance } = await WebAssembly.instantiate(readFileSync(args[0]), { wasi_snapshot_preview1: wasi.wasiImport });
process.exitCode = wasi.start(instance);
