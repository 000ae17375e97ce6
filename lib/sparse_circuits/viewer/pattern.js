// A head's attention pattern on this prompt, as a grid with its tokens and a scale.

import { axisName, headOf, make, tokenAt, unpack } from "./text.js";

const LEVELS = 63; // of a weight, above 0, as data.py packs it
const MOST_CELLS = 16; // along a side
const CELL = 12; // pixels
const NAMES = 72; // pixels for the tokens' names
const LONGEST_NAME = 11; // letters; a longer token goes by its position

// In a long prompt, keep the attention edge's own tokens, and those that its reader reads most.
function positionsFor(edge, length, levelAt) {
  const all = Array.from({ length }, (_, at) => at);
  const strength = (at) => {
    if (at === edge.key || at === edge.query) return Infinity;
    return at < edge.query ? levelAt(edge.query, at) : -1;
  };
  const kept = all.toSorted((a, b) => strength(b) - strength(a) || b - a).slice(0, MOST_CELLS);
  return kept.toSorted((a, b) => a - b);
}

async function paint(figure, panel, edge) {
  const [top, packed] = panel.patterns[headOf(edge)];
  const levels = await unpack(packed); // the lower triangle, row by row
  const levelAt = (query, key) => levels[(query * (query + 1)) / 2 + key];
  const positions = positionsFor(edge, panel.tokens.length, levelAt);
  const side = CELL * positions.length;
  const shade = (level) => level && 0.06 + (0.94 * level) / LEVELS;

  const rows = positions.map((query, row) => {
    const full = axisName(panel, query);
    const name = [...full].length > LONGEST_NAME ? `(token ${query})` : full;
    const middle = CELL * (row + 0.5);
    const cells = positions.slice(0, row + 1).map((key, column) => {
      const level = levelAt(query, key);
      const weight = level ? `about ${(top * (level / LEVELS) ** 2).toFixed(2)}` : "closed";
      const place = { x: NAMES + CELL * column, y: CELL * row, width: CELL, height: CELL };
      return make(
        query === edge.query && key === edge.key ? "rect.cell.own" : "rect.cell",
        { ...place, "fill-opacity": shade(level) },
        make("title", {}, `${tokenAt(panel, query)} reads ${tokenAt(panel, key)}: ${weight}`),
      );
    });
    const transform = `translate(${NAMES + middle} ${side + 6}) rotate(-70)`;
    return [
      cells,
      make("text.token", { x: NAMES - 4, y: middle }, name),
      make("text.token", { transform }, name),
    ];
  });

  const scale = [0, 0.1, 0.5, 1].map((share) => {
    const style = `opacity: ${shade(LEVELS * Math.sqrt(share))}`;
    return [make("span.swatch", {}, make("span", { style })), `${+(top * share).toFixed(2)} `];
  });
  const label = `The pattern of head ${headOf(edge)} in ${panel.model}`;
  const size = { width: NAMES + side + 2, height: side + NAMES };
  const left = panel.tokens.length - positions.length;
  figure.append(
    make("svg", { ...size, role: "img", "aria-label": label }, rows),
    make("p.note.scale", {}, "Weight: ", scale, left > 0 && `(${left} tokens are left out)`),
  );
}

// Draw the head of `edge` in its own model, and in every other that has the same tokens.
export function patterns(own, panels, edge) {
  const isAlike = (panel) =>
    panel !== own && panel.patterns?.[headOf(edge)] && `${panel.tokens}` === `${own.tokens}`;
  const figures = [own, ...panels.filter(isAlike)].map((panel) => {
    const figure = make("figure", {}, make("figcaption", {}, panel.model));
    paint(figure, panel, edge);
    return figure;
  });
  const note = "Each row’s token reads the columns’ tokens. The box is this attention edge.";
  return [make("h4", {}, "This head on the whole prompt"), make("p.note", {}, note), figures];
}
