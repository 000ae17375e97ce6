// The picture of one trace, and its legend. A mark is an attention edge's arrow or an MLP's square.

import { LANE, withWord } from "./layout.js";
import { headOf, make, tokenAt } from "./text.js";

export function drawAxes(panel, { positions, names, xOf, step, bands, width, bottom }) {
  const layers = bands.map(({ layer, top, height }) => [
    layer % 2 && make("rect.band", { y: top, width, height }),
    make("text.layer", { x: 18, y: top + height / 2 }, `${layer}`),
  ]);
  const tokens = positions.map((at, index) => {
    const transform = `translate(${xOf(index) + 3} ${bottom + 9}) rotate(-55)`;
    const isVaried = panel.varied.includes(at);
    const half = Math.min(step / 2, 10);
    const hint = at === null ? "Tokens left out" : `${tokenAt(panel, at)}, position ${at}`;
    return [
      at !== null && make("path.grid", { d: `M${xOf(index)} 4V${bottom}` }),
      isVaried &&
      make("rect.stripe", { x: xOf(index) - half, y: 4, width: 2 * half, height: bottom - 4 }),
      make(
        isVaried ? "text.token.varied" : "text.token",
        { transform },
        names[index],
        make("title", {}, hint),
      ),
    ];
  });
  const title = make("text.axis", { x: width - 4, y: bottom + 10 }, "↑ layers");
  return make("g", { "aria-hidden": true }, layers, tokens, title);
}

function arrow(edge, from, to, y) {
  const size = 1 + 4.5 * Math.min(1, Math.abs(edge.effect)) ** 0.6;
  const tip = 2.5 + size / 2;
  if (edge.key === edge.query) {
    return make("circle.line", { cx: to, cy: y, r: tip + 0.5, "stroke-width": 0.6 + size / 3 });
  }
  // Both ends may be among the tokens that are left out.
  if (from === to) return make("circle.end", { cx: to, cy: y, r: 1.5 });
  return [
    make("path.line", { d: `M${from} ${y}H${to - 2 * tip + 1}`, "stroke-width": size }),
    make("circle.end", { cx: from, cy: y, r: 1 + size / 2 }),
    make("path.end", { d: `M${to} ${y}l${-2 * tip} ${-tip}v${2 * tip}z` }),
  ];
}

function edgeLabel(panel, edge) {
  const head = headOf(edge);
  if (edge.off) return `${head} ✕ off`;
  const label = withWord(head, edge.says);
  return label === head ? `${head} ${panel.profiles?.[head]?.name ?? ""}`.trim() : label;
}

function drawEdge(panel, edge, layout) {
  const [from, to, y] = [layout.x(edge.key), layout.x(edge.query), layout.y.get(edge)];
  const isNamed = layout.named.has(edge);
  const height = isNamed ? LANE : 4;
  const kinds = [
    edge.effect < 0 && "against",
    !edge.open && "closed",
    edge.off && "off",
    !isNamed && "weak",
  ];
  const [reader, read] = [tokenAt(panel, edge.query), tokenAt(panel, edge.key)];
  const width = to - from + (isNamed ? 42 : 12);
  return make(
    ["g.mark.edge", ...kinds.filter(Boolean)].join("."),
    { "data-row": edge.row },
    make("title", {}, `${headOf(edge)}: ${reader} ${edge.open ? "reads" : "is closed to"} ${read}`),
    make("rect.target", { x: from - 6, y: y - height / 2, width, height }),
    arrow(edge, from, to, y),
    make("text.label", { x: to + 8, y }, edgeLabel(panel, edge)),
  );
}

// A square is larger where more of the prediction is lost without that step.
function drawMlp(panel, step, layout) {
  const [x, y] = [layout.x(step.position), layout.y.get(step)];
  const lost = Math.min(1, Math.max(0, 1 - step.without / panel.probabilities.whole || 0));
  const side = 5 + 5 * lost;
  const isLast = !panel.mlps.some((s) => s.layer === step.layer && s.position > step.position);
  return make(
    "g.mark.mlp",
    { "data-step": step.row },
    make("title", {}, `MLP ${step.layer} at ${tokenAt(panel, step.position)}`),
    make("rect.target", { x: x - 7, y: y - 7, width: isLast ? 42 : 14, height: 14 }),
    make("rect.end", { x: x - side / 2, y: y - side / 2, width: side, height: side }),
    isLast && make("text.label", { x: x + 8, y }, withWord("MLP", step.says)),
  );
}

export function drawMark(panel, mark, layout) {
  return mark.isMlp ? drawMlp(panel, mark, layout) : drawEdge(panel, mark, layout);
}

// A link runs from where one attention edge writes to the nearer end of one that depends on it.
export function drawLink(panel, link, { x, y }) {
  const [source, target] = [panel.edges[link.source], panel.edges[link.target]];
  const isAtKey = link.kind === "what" || (source.query <= target.key && target.key < target.query);
  const [x0, y0] = [x(source.query), y.get(source)];
  const [x1, y1] = [isAtKey ? x(target.key) : x(target.query) - 5, y.get(target)];
  const bend = Math.min(x0, x1) - (link.kind === "why" ? 10 : 16) - (y0 - y1) / 12;
  return make(`path.link.${link.kind}`, { d: `M${x0} ${y0}Q${bend} ${(y0 + y1) / 2} ${x1} ${y1}` });
}

export function legend() {
  const item = (shape, text) => make("li", {}, make("svg", { width: 30, height: 14 }, shape), text);
  const sample = (kind) =>
    make(`g.edge.${kind}`, {}, arrow({ key: 0, query: 1, effect: 0.15 }, 3, 28, 7));
  const link = (kind) => make(`path.link.${kind}`, { d: "M2 12Q8 2 28 2" });
  const square = make("rect.end", { x: 10, y: 2, width: 10, height: 10 });
  const named = (name, text) => make("li", {}, make("b", {}, name), text);
  return make(
    "ul.legend",
    { "aria-label": "Legend" },
    item(sample(""), "from a token to its reader; a wider one has more effect"),
    item(sample("against"), "works against the prediction"),
    item(sample("weak"), "weaker, with no label"),
    item(sample("closed"), "matters by being closed"),
    item(sample("off"), "switched off"),
    item(make("g.edge", {}, make("circle.line", { cx: 15, cy: 7, r: 4 })), "a token reads itself"),
    item(make("g.mlp", {}, square), "an MLP, which works on one token, and is needed there"),
    item(make("rect.stripe", { x: 8, width: 14, height: 14 }), "a varied token"),
    item(link("why"), "the lower arrow decides where the upper one looks"),
    item(link("what"), "the lower arrow decides what the upper one carries"),
    named("9.6 “Mary”", "head 6 of layer 9, and a word that it promotes"),
    named("4.11 previous", "a head, and what it mostly reads in other text"),
    named("⋯", "a chat’s template, or other tokens that are left out"),
  );
}
