// Written by native/tools/make_formats.py, from the tables in intattn/runtime/tables/.

const ARITHMETIC_VERSION = 1;
const NEWEST_RECEIPT_VERSION = 3;
const LIMITS = {
  MAX_VOCAB: 1048576,
  MAX_HIDDEN: 8192,
  MAX_MLP: 65536,
  MAX_LAYERS: 1024,
  MAX_HEADS: 1024,
  MAX_MODEL_HEAD_DIM: 512,
  MAX_QUERY_WIDTH: 65536,
  MAX_CONTEXT: 2147483647,
  MAX_ROPES: 2,
  MAX_POSITIONS: 32768,
  MAX_EXPERTS: 1024,
  MAX_ALL_EXPERTS: 16384,
  MAX_MODEL_SOFTCAP: 10000,
  MAX_HEADER_BYTES: 16777216,
  MAX_CODE: 1073741824,
  MAX_RATIO: 2147483648,
  MAX_LOGIT: 1073741824,
  MAX_STOPS: 64,
  MAX_STOP_CHARACTERS: 256,
  MAX_STOP_TOKENS: 16777216,
  MAX_CONSTRAINT_CHARACTERS: 262144,
  MAX_TOP_LOGPROBS: 20,
  MAX_FILE_BYTES: 268435456,
};
const PLAIN_WEIGHTS = "int8";
const PLAIN_PRECISION = "int8";
const WEIGHT_FORMATS = {
  int8: { layer_bits: 8, table_bits: 8, method: "rounded", file_version: 1, receipt_version: 1 },
  even8: { layer_bits: 8, table_bits: 8, method: "balanced", file_version: 3, receipt_version: 3 },
  fit8: { layer_bits: 8, table_bits: 8, method: "fitted", file_version: 2, receipt_version: 2 },
  fit6: { layer_bits: 6, table_bits: 6, method: "fitted", file_version: 2, receipt_version: 2 },
  fit4: { layer_bits: 4, table_bits: 6, method: "fitted", file_version: 2, receipt_version: 2 },
};
const SETTING_RULES = {
  max_tokens: { kind: "integer", default: 256, low: 0, high: 2147483647, since: 1 },
  temperature: { kind: "real", default: 0.0, low: 0, high: 1000000.0, since: 1 },
  top_k: { kind: "integer", default: 0, low: 0, high: 2147483647, since: 1 },
  top_p: { kind: "real", default: 1.0, low: 0, high: 1, since: 1 },
  min_p: { kind: "real", default: 0.0, low: 0, high: 1, since: 1 },
  repetition_penalty: { kind: "real", default: 1.0, low: 0.01, high: 100, since: 1 },
  seed: { kind: "integer", default: 0, low: 0, high: 18446744073709551615n, since: 1 },
  stop: { kind: "texts", default: [], low: null, high: null, since: 1 },
  stop_tokens: { kind: "integers", default: [], low: null, high: null, since: 1 },
  presence_penalty: { kind: "real", default: 0.0, low: -100, high: 100, since: 2 },
  frequency_penalty: { kind: "real", default: 0.0, low: -100, high: 100, since: 2 },
  logit_bias: { kind: "biases", default: [], low: -100, high: 100, since: 2 },
  schema: { kind: "text", default: null, low: null, high: null, since: 2 },
  regex: { kind: "text", default: null, low: null, high: null, since: 2 },
  grammar: { kind: "text", default: null, low: null, high: null, since: 2 },
};
const CONSTRAINTS = ["schema", "regex", "grammar"];
const RECEIPT_FIELDS = {
  format: { kind: "text", since: 1 },
  version: { kind: "integer", since: 1 },
  arithmetic: { kind: "integer", since: 1 },
  model: { kind: "object", since: 1, fields: {
    name: { kind: "text", since: 1 },
    revision: { kind: "text or null", since: 1 },
    digest: { kind: "text", since: 1 },
    adapter: { kind: "object", since: 2, absent: null, fields: {
      name: { kind: "text", since: 1 },
      revision: { kind: "text or null", since: 1 },
    } },
    weights: { kind: "text", since: 2, absent: "int8", choices: {"int8": 1, "even8": 3, "fit8": 2, "fit6": 2, "fit4": 2} },
    precision: { kind: "text", since: 3, absent: "int8", choices: {"int8": 1, "fast": 3} },
  } },
  settings: { kind: "object", since: 1, fields: {
    max_tokens: { kind: "integer", since: 1 },
    temperature: { kind: "real", since: 1 },
    top_k: { kind: "integer", since: 1 },
    top_p: { kind: "real", since: 1 },
    min_p: { kind: "real", since: 1 },
    repetition_penalty: { kind: "real", since: 1 },
    seed: { kind: "integer", since: 1 },
    stop: { kind: "texts", since: 1 },
    stop_tokens: { kind: "integers", since: 1 },
    presence_penalty: { kind: "real", since: 2, absent: 0.0 },
    frequency_penalty: { kind: "real", since: 2, absent: 0.0 },
    logit_bias: { kind: "biases", since: 2, absent: [] },
    schema: { kind: "text", since: 2, absent: null },
    regex: { kind: "text", since: 2, absent: null },
    grammar: { kind: "text", since: 2, absent: null },
  } },
  prompt: { kind: "integers", since: 1 },
  tokens: { kind: "integers", since: 1 },
  text: { kind: "text", since: 1 },
  finish_reason: { kind: "text", since: 1 },
  chain: { kind: "texts", since: 1 },
  context: { kind: "integer", since: 2, absent: null },
  reading: { kind: "object", since: 2, absent: null, fields: {
    continues: { kind: "flag", since: 1 },
    amended: { kind: "flag", since: 1 },
  } },
  masks: { kind: "object", since: 2, absent: null, fields: {
    library: { kind: "text", since: 1 },
    bits: { kind: "text", since: 1 },
    order: { kind: "integers", since: 1 },
  } },
};
