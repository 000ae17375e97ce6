// The card of the selected arrow or square, and where on the screen it goes.

import { patterns } from "./pattern.js";
import { button, count, headOf, make, percent, quoted, tokenAt, visible, word } from "./text.js";

const MOST_LINKS = 5; // that a card lists of each kind
const CARD_WIDTH = 310; // pixels
const SENDS = {
  mean: "only its average message over copies of the prompt with other text in the varied places",
  twin: "what it sends on the corrupt prompt",
  nothing: "nothing",
};
const RULES = {
  itself: "the token itself",
  previous: "the previous token",
  duplicate: "an earlier copy of the token",
  induction: "the token after an earlier copy",
};

export const offMeans = (scene) => `An attention edge that is off sends ${SENDS[scene.off]}.`;

// A number, with its name and what it is a number of.
function fact(name, title, value, meaning) {
  if (value === null) return null;
  const shown = make("b", { "data-fact": name }, value);
  return make("div.fact", {}, make("span", {}, title), shown, make("p.note", {}, meaning));
}

const share = (value) => value === null ? null : percent(value);

function writes(panel, mark) {
  const logit = panel.contrast ? "the answer’s lead" : `the logit of ${quoted(panel.prediction)}`;
  return [
    fact("direct", "Direct share", share(mark.direct), `What it writes straight into ${logit}.`),
    fact("says", "It says", mark.says || null, "The tokens that its output promotes."),
  ];
}

function edgeFacts(panel, edge) {
  const outcome = panel.has_twin
    ? "The share of the effect that the rest of the trace explains."
    : `The probability of ${quoted(panel.prediction)} with only the rest of the trace on.`;
  const weight = panel.sums_to_one
    ? "How much of the reader’s attention it gets, out of 1."
    : "In a sparse head, weights need not sum to 1. A learned gain can lift one above 1.";
  return [
    fact(
      "effect",
      "Share of the effect",
      share(edge.effect),
      "Its part in the change from all attention edges off to all on.",
    ),
    fact("without", "The trace without this one arrow", share(edge.without), outcome),
    fact(
      "cost",
      "Cost of removing it",
      share(edge.cost),
      "The share of the effect that the trace loses without it. Where no answer was given, the " +
        "effect is measured over all next tokens, and not only the top one.",
    ),
    writes(panel, edge),
    fact("weight", "Attention weight", edge.weight.toFixed(2), weight),
  ];
}

function linkList(panel, title, links, end, select) {
  if (!links.length) return null;
  const strongest = links.toSorted((a, b) => b.direct - a.direct || a[end] - b[end]);
  const rows = [...new Set(strongest.map((link) => link[end]))];
  const buttons = rows.slice(0, MOST_LINKS).map((row) => {
    const other = panel.edges[row];
    const name = (at) => {
      const isRepeated = panel.tokens.filter((token) => token === panel.tokens[at]).length > 1;
      return [word(tokenAt(panel, at)), isRepeated && ` (${at})`];
    };
    const text = [`${headOf(other)}: `, name(other.query), " reads ", name(other.key)];
    return button(text, () => select(other), { class: "sc-chip" });
  });
  const more = rows.length > MOST_LINKS && ` and ${rows.length - MOST_LINKS} more`;
  return make("div.links", {}, make("h4", {}, title), buttons, more);
}

function links(panel, edge, select) {
  const into = panel.links.filter((link) => link.target === edge.row);
  const onwards = panel.links.filter((link) => link.source === edge.row);
  const ofKind = (kind) => into.filter((link) => link.kind === kind);
  // That an arrow needs no other is known only if each one below it was removed in turn.
  const isKnown = panel.edges.every((other) => other.layer >= edge.layer || other.cost !== null);
  const isSpare = edge.cost !== null && Math.abs(edge.cost) < 0.005;
  const sentences = [
    !into.length && isKnown && "It needs no other single attention edge.",
    edge.stand_ins && "Others stand in for it when it is removed.",
    !edge.stand_ins && isSpare && "Removing it alone changes almost nothing.",
    !onwards.length && edge.cost !== null && "No other arrow depends on it alone.",
    (!isKnown || edge.cost === null) &&
    `Only the strongest ${panel.most_removed} were removed in turn, so links may be missing.`,
  ];
  return [
    make("p", {}, sentences.filter(Boolean).join(" ")),
    linkList(panel, "Where it looks depends on", ofKind("why"), "source", select),
    linkList(panel, "What it carries depends on", ofKind("what"), "source", select),
    linkList(panel, "These depend on it", onwards, "target", select),
  ];
}

function elsewhere(profile) {
  if (!profile) return null;
  const title = make("h4", {}, "This head in ordinary text");
  if (!profile.rate) return make("div.profile", {}, title, "It reads at most the first token.");
  const habit = profile.name
    ? `It mostly reads ${RULES[profile.name]} (${percent(profile.share)} of its reads). `
    : `It typically reads ${count(profile.distance, "token")} back. `;
  const rate = `It makes ${count(+(100 * profile.rate).toPrecision(2), "read")} in 100 tokens. `;
  const favourites = profile.tokens.length > 0 &&
    ["It favours ", profile.tokens.map((token) => [word(token), " "])];
  const examples = profile.examples.map(([before, read, gap, reader]) =>
    make(
      "li",
      {},
      visible(before),
      make("mark", {}, reader ? visible(read) : make("u", {}, visible(read))),
      visible(gap),
      make("u", {}, visible(reader)),
    )
  );
  return make(
    "div.profile",
    {},
    title,
    make("p", {}, habit, rate, favourites),
    make("ul.examples", {}, examples),
    make("p.note", {}, "The underlined token reads the shaded one."),
  );
}

function mlpFacts(panel, step) {
  const outcome = `The probability of ${quoted(panel.prediction)} in the whole model, when this ` +
    "MLP’s output at this token no longer depends on the varied text.";
  const neurons = step.neurons.map(([number, direct, says]) =>
    make("li", {}, `Neuron ${number} writes ${percent(direct)}`, says && `, and says “${says}”`)
  );
  return [
    fact("without", "The model without this step", share(step.without), outcome),
    writes(panel, step),
    neurons.length > 0 &&
    [make("h4", {}, "The neurons that write most of the logit"), make("ul.examples", {}, neurons)],
  ];
}

// `actions` has `select(mark)`, and in the explorer also `toggle(edge)`.
export function cardOf(scene, panels, panel, mark, actions) {
  const place = (at) => [word(tokenAt(panel, at)), ` (position ${at})`];
  const name = mark.isMlp ? `MLP ${mark.layer}` : `Head ${headOf(mark)}`;
  const close = button("✕", () => actions.select(null), { "aria-label": "Close the card" });
  const title = make("div.title", {}, make("h3", {}, `${name} in ${panel.model}`), close);
  const isSwitched = panel.edges.some((edge) => edge.off);
  const stale = isSwitched &&
    make("p.stale", {}, "The numbers below were found before any arrow was switched off.");
  if (mark.isMlp) {
    const works = make(
      "p",
      {},
      "It works on ",
      place(mark.position),
      ", and reads no other token.",
    );
    return [title, works, stale, mlpFacts(panel, mark)];
  }

  const why = panel.is_rough ? "Only the faithful trace can be switched." : offMeans(scene);
  const switcher = actions.toggle && [
    button(mark.off ? "Switch it on" : "Switch it off", () => actions.toggle(mark), {
      class: "sc-switch",
      "data-key": "switch",
      disabled: Boolean(panel.is_rough),
    }),
    make("p.note", {}, why),
  ];
  return [
    title,
    make("p", {}, place(mark.query), mark.open ? " reads " : " is closed to ", place(mark.key)),
    switcher,
    stale,
    edgeFacts(panel, mark),
    links(panel, mark, actions.select),
    elsewhere(panel.profiles?.[headOf(mark)]),
    patterns(panel, panels, mark),
  ];
}

export function help(canSwitch) {
  const keys = "With the keyboard, Tab to a picture, and go through its arrows and squares with " +
    `the arrow keys. ${canSwitch ? "Enter switches an arrow off or on. " : ""}Escape clears.`;
  return [
    make("p", {}, "Click an arrow or a square. Its card says what it does, and what it needs."),
    make("p.note", {}, keys),
  ];
}

// The part of `element` that is on the screen. Unlike the window's size, this also holds in a
// notebook's scrolling panel, and in a frame.
function onScreen(element) {
  return new Promise((resolve) => {
    const observer = new IntersectionObserver(([entry]) => {
      observer.disconnect();
      resolve(entry.intersectionRect);
    });
    observer.observe(element);
  });
}

// Put the card where it can be seen, and where it does not hide the selected mark's `node`: beside
// that mark's panel if there is room, and otherwise above or below the mark.
export async function placeCard(card, body, node) {
  const seen = await onScreen(body);
  if (!seen.height || !node.isConnected) return;
  const [box, mark, panel, stage] = [body, node, node.closest("section"), body.firstChild].map(
    (element) => element.getBoundingClientRect(),
  );
  let [left, width, top, bottom] = [box.left, CARD_WIDTH, seen.top, seen.bottom];
  if (box.right - stage.right >= CARD_WIDTH) left = box.right - CARD_WIDTH;
  else if (box.right - panel.right >= CARD_WIDTH) left = panel.right;
  else if (panel.left - box.left >= CARD_WIDTH) left = panel.left - CARD_WIDTH;
  else {
    width = box.width;
    if (mark.top - top > bottom - mark.bottom) bottom = mark.top - 12;
    else top = mark.bottom + 12;
  }
  const lengths = {
    left: left - box.left,
    top: top - box.top + 4,
    width,
    "max-height": Math.max(120, bottom - top - 8),
  };
  for (const [name, pixels] of Object.entries(lengths)) card.style.setProperty(name, `${pixels}px`);
}
