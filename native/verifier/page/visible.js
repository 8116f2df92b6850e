// Users' text in the page. It only ever goes into text nodes, and whatever could hide a part of it is shown as a chip.

// Past these, laying a text out would stall the page.
const MAX_SHOWN_CHARACTERS = 2 ** 20;
const MAX_SHOWN_NODES = 20000;

const TAG_OFFSET = 0xe0000; // tag characters are an invisible copy of ASCII
const MOST_LINE_ENDS = 3;
const MOST_SPACES = 40;

const SPECIAL_PATTERNS = [
  /(?=\p{Emoji})(\p{RGI_Emoji})/v, // whose joiners hide nothing
  /([\u{e0020}-\u{e007e}]+)/v, // tag characters
  /([ \t\n]+)/v,
  /[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]/v, // any other that has no shape
];
const SPECIAL = new RegExp(SPECIAL_PATTERNS.map(({ source }) => source).join("|"), "gv");

const byId = (id) => document.getElementById(id);
const inDigits = (number) => number.toLocaleString("en");
const counted = (count, noun) => `${inDigits(count)} ${noun}${count === 1 ? "" : "s"}`;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), className && { className });
  made.append(...children);
  return made;
}

const chip = (text) => element("span", "chip", text);

function shownSpace(space) {
  const lineEnds = space.split("\n").length - 1;
  if (lineEnds > MOST_LINE_ENDS) return ["\n", chip(counted(lineEnds - 1, "blank line")), "\n"];
  const spaces = space.length - lineEnds;
  return spaces > MOST_SPACES ? [chip(counted(spaces, "space")), "\n".repeat(lineEnds)] : [space];
}

function shownSpecial([found, emoji, tags, space]) {
  if (emoji) return [emoji];
  if (space) return shownSpace(space);
  const hidden = Array.from(tags ?? "", (tag) => String.fromCharCode(tag.codePointAt(0) - TAG_OFFSET)).join("");
  return [
    chip(tags ? `hidden text: ${hidden}` : `U+${found.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`),
  ];
}

// Adds text to `nodes`, and returns how many of its characters there was no room for.
function addVisible(nodes, whole) {
  const text = whole.slice(0, MAX_SHOWN_CHARACTERS);
  let [plain, end] = ["", 0];
  for (const match of text.matchAll(SPECIAL)) {
    if (nodes.length > MAX_SHOWN_NODES) return whole.length - end;
    plain += text.slice(end, match.index);
    end = match.index + match[0].length;
    for (const part of shownSpecial(match)) {
      if (part instanceof Node) nodes.push(plain, part);
      plain = part instanceof Node ? "" : plain + part;
    }
  }
  nodes.push(plain + text.slice(end));
  return whole.length - text.length;
}

// Of the segments that report.js makes of some tokens.
function visibleSegments(segments) {
  const [nodes, fragment] = [[], new DocumentFragment()];
  let left = 0;
  for (const { text, kind } of segments) {
    if (left || nodes.length > MAX_SHOWN_NODES) left += text.length;
    else if (kind === "text") left += addVisible(nodes, text);
    else if (kind === "fault") nodes.push(element("mark", "", marked(text)));
    else nodes.push(element("span", kind, visible(text)), kind === "lookalike" ? chip("only text") : "");
  }
  fragment.append(...nodes, left ? chip(`${counted(left, "more character")}, not shown`) : "");
  return fragment;
}

const visible = (text) => visibleSegments([{ kind: "text", text }]);
const show = (id, text) => byId(id).replaceChildren(visible(text));

// Within a mark, where a line end would show nothing.
const marked = (text) => visible(text.replaceAll("\n", "↵\n"));
