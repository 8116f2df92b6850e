// The list of results. A row is added once and stays, so that the focus and open rows outlast new verdicts.

const ROWS_AT_A_TIME = 100;
const MOST_PATHS = 200;
const ID_CHARACTERS = 80;
const PREVIEW_CHARACTERS = 200;
const CONTEXT_CHARACTERS = 120;

// Two texts, each with the part in which they differ marked, and some of what they share around it.
function differenceView({ claimed, given }) {
  const [first, second] = [claimed, given].map((text) => [...text.slice(0, MAX_SHOWN_CHARACTERS)]);
  const shortest = Math.min(first.length, second.length);
  let [start, end] = [0, 0];
  while (start < shortest && first[start] === second[start]) start++;
  while (start + end < shortest && first.at(-1 - end) === second.at(-1 - end)) end++;
  for (; start && /[\p{L}\p{N}]/u.test(first[start - 1]); start--); // whole words are easier to read
  for (; end && /[\p{L}\p{N}]/u.test(first.at(-end)); end--);

  function side(name, title, characters) {
    const part = (from, to) => visible(characters.slice(Math.max(from, 0), to).join(""));
    const stop = characters.length - end;
    const before = [start > CONTEXT_CHARACTERS ? chip("…") : "", part(start - CONTEXT_CHARACTERS, start)];
    const after = [part(stop, stop + CONTEXT_CHARACTERS), end > CONTEXT_CHARACTERS ? chip("…") : ""];
    const mark = element("mark", "", start < stop ? marked(characters.slice(start, stop).join("")) : chip("nothing"));
    return element("div", name, element("h4", "", title), textBox("", ...before, mark, ...after));
  }
  return element(
    "div",
    "difference",
    side("claimed", "The file claims", first),
    side("given", "The model gives", second),
  );
}

function textBox(name, ...children) {
  return Object.assign(element("pre", name, ...children), { dir: "auto" });
}

function factList(name, facts) {
  const rows = facts.flatMap(([term, text]) => [element("dt", "", visible(term)), element("dd", "", visible(text))]);
  return element("dl", name, ...rows);
}

function detailsOf(result) {
  const { verdict, message, difference, prompt, reply, isCutShort, steering, settings, notChecked, modelName, digest } =
    result;
  const body = element("div", "body", element("p", "reason", visible(message)));
  const heading = (title) =>
    element("h4", "", verdict === "valid" ? title : `${title}, as the receipt's tokens claim it`);
  if (difference) body.append(differenceView(difference));
  if (steering?.length) {
    const warning = "These settings steered the reply, so it may not be what the model would say by itself.";
    body.append(element("div", "steering", element("p", "", warning), factList("", steering)));
  }
  if (prompt) body.append(heading("Prompt"), textBox("prompt", visibleSegments(prompt)));
  if (reply) body.append(heading("Reply"), textBox("reply", visibleSegments(reply)));
  if (reply && isCutShort) body.append(element("p", "aside", "The reply was cut short by a limit on its length."));
  if (notChecked.length) {
    const paths = notChecked.slice(0, MOST_PATHS).flatMap((path) => [element("code", "", visible(path)), " "]);
    if (notChecked.length > MOST_PATHS)
      paths.push(chip(`and ${counted(notChecked.length - MOST_PATHS, "more field")}`));
    body.append(
      element("h4", "", "Not checked: these fields of the result could say anything"),
      element("p", "not-checked", ...paths),
    );
  }
  const facts = [
    ["Claimed name", modelName && `${modelName} (a name cannot be checked)`],
    ["Precision", result.precision],
    ["Settings", settings],
    ["Reply digest", digest],
  ].filter(([, text]) => text);
  body.append(factList("facts", facts));
  return body;
}

function rowOf(result, trust, isOpen) {
  const { verdict, place, id, reply, steering, message } = result;
  const said = reply
    ?.map(({ text }) => text)
    .join("")
    .replace(/\s+/g, " ");
  const preview = verdict === "valid" ? said || "The reply is empty." : message;
  const summary = element(
    "summary",
    "",
    element("span", "badge", verdictName(verdict, trust)),
    element("span", "place", visible(id === undefined ? place : `${id.slice(0, ID_CHARACTERS)} (${place})`)),
    steering?.length ? element("span", "steered", "steered") : "",
    element("span", "preview", visible(preview.slice(0, PREVIEW_CHARACTERS))),
  );
  const details = element("details", "", summary);
  details.dataset.verdict = verdict;
  const fill = () => details.children.length < 2 && details.append(detailsOf(result));
  details.addEventListener("toggle", fill);
  if ((details.open = isOpen)) fill();
  return element("li", "", details);
}

class ResultList {
  #results = [];
  #trust = "absent";
  #isAlone = false;
  #next = 0; // of the results: those before it have a row, or were filtered out
  #room = ROWS_AT_A_TIME;

  constructor() {
    byId("filter").onchange = () => this.#restart();
    byId("more").onclick = () => {
      const shown = byId("results").children.length;
      this.#room += ROWS_AT_A_TIME;
      this.update();
      byId("results").children[shown].querySelector("summary").focus();
    };
  }

  // `results` may grow, which `update` follows.
  show(results, trust, total) {
    if (results !== this.#results) byId("filter").reset();
    [this.#results, this.#trust, this.#isAlone] = [results, trust, total === 1];
    byId("filter").hidden = total < 2;
    this.#restart();
  }

  #restart() {
    [this.#next, this.#room] = [0, ROWS_AT_A_TIME];
    byId("results").replaceChildren();
    this.update();
  }

  update() {
    const [list, wanted] = [byId("results"), byId("filter").elements.verdict.value];
    for (; this.#next < this.#results.length; this.#next++) {
      const result = judged(this.#results[this.#next], this.#trust);
      if (wanted && result.verdict !== wanted) continue;
      if (list.children.length === this.#room) break;
      list.append(rowOf(result, this.#trust, this.#isAlone));
    }
    byId("more").hidden = this.#next === this.#results.length;
  }
}
