// One model's panel: three probabilities, the frame for its picture, and its other numbers.
// All that stands above the picture has a fixed height, so that the picture never moves.

import { count, make, percent, quoted, visible, word } from "./text.js";

function rowsOf(columns) {
  const names = Object.keys(columns);
  return columns[names[0]].map((_, row) => ({
    row,
    ...Object.fromEntries(names.map((name) => [name, columns[name][row]])),
  }));
}

// Turn a panel's columns into rows, and give it its share of the page's patterns and profiles.
// A panel of the explorer that has no trace yet has only `model` and `waiting`.
export function prepared(panel, side, page) {
  if (panel.waiting) return { ...panel, side, edges: [], mlps: [], links: [], marks: [] };
  const edges = rowsOf(panel.edges);
  const mlps = rowsOf(panel.mlps).map((step) => ({ ...step, isMlp: true }));
  const marks = [...panel.strongest.map((row) => edges[row]), ...mlps];
  // A mark keeps its id when a faithful trace takes the place of a rough one.
  for (const mark of marks) {
    mark.id = [side, mark.layer, mark.head, mark.query, mark.key, mark.position].join();
  }
  const shared = { patterns: page.patterns[panel.patterns], profiles: page.profiles[panel.model] };
  return { ...panel, ...shared, side, edges, mlps, marks, links: rowsOf(panel.links) };
}

function bar(label, probability, attributes = {}) {
  const style = `--sc-share: ${100 * probability}%`;
  const value = make("b", attributes, percent(probability));
  return make("li", { style }, make("span", {}, label), value);
}

function lead(panel) {
  const off = panel.edges.filter((edge) => edge.off).length;
  const size = count(panel.edges.length, "attention edge");
  const labels = {
    whole: off ? `in the whole model (${off} switched off)` : "in the whole model",
    trace: off ? "with only the rest of the trace on" : `with only the trace on (${size})`,
    without: "in the whole model with all of the trace off",
  };
  const bars = Object.entries(labels).map(([run, label]) =>
    bar(label, panel.probabilities[run], { "data-run": run })
  );
  return [
    make("p.line", {}, "The probability that ", word(panel.prediction), " comes next:"),
    make("ul.bars", {}, bars),
  ];
}

function whyEmpty(scene, panel) {
  if (panel.depends) {
    return "The trace is empty. Attention is not needed: with every attention edge off, the " +
      "model predicts as much.";
  }
  const varied = scene.varied.map(quoted).join(" and ") || "the prompt’s text";
  return `The trace is empty. The prediction does not depend on ${varied}: with other text ` +
    "there, the model predicts the same.";
}

function measures(panel) {
  const line = (name, ...meaning) => make("p.note", {}, make("b", {}, name), ...meaning);
  const subject = panel.contrast ? `the lead of ${visible(panel.contrast)}` : "the prediction";
  const left = panel.has_twin && ` With all of the trace off, ${percent(panel.without)} is left.`;
  return [
    line(
      `It explains ${percent(panel.explained)} of the effect.`,
      ` The effect is the change in ${subject} from all attention edges off to all on.`,
      left,
    ),
    line(
      `Its stability is ${panel.stability.toFixed(2)}.`,
      " That is the worst share that it explains when random other attention edges are on too.",
      " Below 0.75, a trace works partly by luck.",
    ),
    !panel.has_twin && !panel.contrast &&
    line(
      `It is ${panel.divergence.toFixed(2)} nats from the whole model.`,
      " 0 is a perfect match.",
    ),
    line(`MLPs write ${percent(panel.mlp_share)} of the logit`, " directly. They always stay on."),
  ];
}

function likeliest(panel) {
  const list = (title, rows) => {
    const bars = rows.map(([token, probability]) => bar(word(token), probability));
    return make("div", {}, make("h4", {}, title), make("ol.bars", {}, bars));
  };
  return make(
    "div.tops",
    {},
    list("Likeliest: whole model", panel.top.whole),
    list("Likeliest: only the trace", panel.top.trace),
  );
}

export function section(scene, panel) {
  const rough = panel.is_rough && make("span.badge", {}, "a rough trace");
  const title = make("h3.line", {}, rough, panel.model);
  const region = (...children) => make("section.panel", { "aria-label": panel.model }, children);
  if (panel.waiting) return region(title, make("p.waiting", {}, panel.waiting));

  const frame = make("div.frame", {
    tabindex: 0,
    role: "application",
    "data-key": `frame-${panel.side}`,
    "aria-label": `The trace of ${panel.model}. The arrow keys go through its arrows and squares.`,
  });
  const story = panel.story &&
    make(
      "details",
      {},
      make("summary", {}, "The story in words"),
      make("p.story", {}, panel.story),
    );
  return region(
    title,
    make("div.lead", {}, lead(panel)),
    !panel.needs_attention && make("p.empty", {}, whyEmpty(scene, panel)),
    panel.marks.length > 0 && frame,
    likeliest(panel),
    panel.needs_attention && measures(panel),
    story,
  );
}
