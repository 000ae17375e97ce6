// Making elements, and writing numbers and tokens so that they can be read.
// A user's text only ever enters the page as a text node.
//
// Python joins these modules into one, so no two of them may define the same name.

const SVG_TAGS = /^(svg|g|path|rect|circle|text|title)$/;

// `make("p.note", {}, "Hello")` is a paragraph of the class "sc-note".
export function make(spec, attributes = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = SVG_TAGS.test(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const name of classes.filter(Boolean)) node.classList.add(`sc-${name}`);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false) node.setAttribute(name, value);
  }
  fill(node, ...children);
  return node;
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(Boolean));
}

// Change what `node` holds. The focus stays on the element that has the same `data-key`.
export function refill(node, ...children) {
  const key = node.contains(document.activeElement) && document.activeElement.dataset.key;
  fill(node, ...children);
  if (key) node.querySelector(`[data-key="${key}"]`)?.focus({ preventScroll: true });
}

export function button(text, onclick, more = {}) {
  return make("button", { type: "button", onclick, ...more }, text);
}

export function menu(label, texts, chosen, choose) {
  const options = texts.map((text, at) => make("option", { selected: at === chosen }, text));
  const onchange = (event) => choose(event.target.selectedIndex);
  const select = make("select", { "aria-label": label, "data-key": label, onchange }, options);
  return make("label.menu", {}, label, select);
}

export async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
export const headOf = (edge) => `${edge.layer}.${edge.head}`;

export function percent(share) {
  const digits = (100 * share).toFixed(Math.abs(share) < 0.1 ? 1 : 0);
  return `${digits.replace(/^-(?=0\.0$)/, "").replace("-", "−")}%`;
}

function codePoint(character) {
  return `[U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}]`;
}

// Running text, with a sign for each character that would break the line.
export function visible(text) {
  return text.replaceAll("\n", "↵").replaceAll("\t", "⇥").replace(/\p{Cc}/gu, codePoint);
}

// A token that stands alone. One that would leave no mark is spelt out.
export function bare(token) {
  const marks = visible(token).replace(/^ +| +$/g, "") || "␣".repeat(token.length);
  return marks.replace(/^[\p{Cf}\p{Z}\p{M}]+(?= \[\d+\/\d+\]$|$)/u, (unseen) => {
    return [...unseen].map(codePoint).join("");
  });
}

export const word = (token) => make("bdi.word", {}, bare(token));
export const quoted = (token) => `“${bare(token)}”`;

export function tokenAt(panel, at) {
  const [clean, corrupt] = [panel.tokens[at], panel.corrupt_tokens[at]];
  return clean === corrupt ? bare(clean) : `${bare(clean)} / ${bare(corrupt)}`;
}

const SPECKS = {
  ",": "comma",
  ".": "period",
  ":": "colon",
  ";": "semicolon",
  "'": "apostrophe",
  "’": "apostrophe",
  '"': "quote",
  "“": "quote",
  "”": "quote",
  "`": "backtick",
  "-": "hyphen",
  "␣": "space",
  "↵": "newline",
};

// A token on an axis, where punctuation would be a speck.
export function axisName(panel, at) {
  const token = tokenAt(panel, at);
  return Object.hasOwn(SPECKS, token) ? `${SPECKS[token]} ${token}` : token;
}

const RULER = document.createElement("canvas").getContext("2d");

export function widthOf(text) {
  RULER.font = "600 11px system-ui, sans-serif";
  return RULER.measureText(text).width;
}
