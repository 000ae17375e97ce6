// Where everything goes: a column for each token, and a lane for each labelled arrow.
// A layout depends on nothing that changes while a trace is shown: not on which arrows are off, on
// the other panels, or on the profiles. So nothing moves under the pointer.

import { axisName, headOf, widthOf } from "./text.js";

const MOST_TOKENS = 32; // beyond which tokens that no labelled arrow uses are left out
const LONGEST_LABEL = 14; // letters of a word beside an arrow
const LONGEST_TOKEN = 24; // letters of a token on the axis
const LEAST_HEIGHT = 340; // pixels, to which a small trace is spread out
const LEAST_STEP = 14; // pixels between two columns
const LEAST_LABEL = 88; // pixels, which leave room for the name of a head's profile
const LEFT = 26;
export const LANE = 14; // pixels of height for a labelled arrow

// A part's name, with the first word that it says which can be shown whole.
export function withWord(name, says) {
  const isLegible = (each) => /[\p{L}\p{N}]/u.test(each) && [...each].length <= LONGEST_LABEL;
  const said = says.split(", ").find(isLegible);
  return said ? `${name} “${said}”` : name;
}

// A chat's template is folded away, and so is a long prompt, but for the tokens that matter.
function columnsOf(panel, named) {
  const length = panel.tokens.length;
  const template = new Set(panel.template);
  const isLong = length - template.size > MOST_TOKENS;
  const used = new Set([
    0,
    length - 1,
    ...panel.varied,
    ...named.flatMap((edge) => [edge.key, edge.query]),
    ...panel.mlps.map((step) => step.position),
  ]);
  const positions = []; // of each column; null stands for tokens that are left out
  const column = panel.tokens.map((_, at) => {
    if (used.has(at) || !(isLong || template.has(at))) positions.push(at);
    else if (positions.at(-1) !== null) positions.push(null);
    return positions.length - 1;
  });
  return { positions, column };
}

// Give each mark a height. Within a layer, the MLP lies above the attention that precedes it.
function stack(panel, named, spanOf, pitch) {
  const [y, bands] = [new Map(), []];
  let top = 4;
  for (let layer = panel.layers - 1; layer >= 0; layer--) {
    const isHere = (mark) => mark.layer === layer;
    const steps = panel.mlps.filter(isHere);
    steps.forEach((step) => y.set(step, top + pitch / 2));
    let next = top + (steps.length ? pitch : 0);

    const lanes = [];
    for (const edge of named.filter(isHere)) {
      const [from, to] = spanOf(edge);
      let lane = lanes.findIndex((taken) => taken.every(([a, b]) => b < from || a > to));
      if (lane < 0) lane = lanes.push([]) - 1;
      lanes[lane].push([from, to]);
      y.set(edge, next + pitch * (lane + 0.5));
    }
    next += pitch * lanes.length;

    // The weaker arrows share what is at most one more lane.
    const weak = panel.edges.filter((edge) => isHere(edge) && !y.has(edge));
    const floor = Math.min(pitch, 4 * weak.length);
    weak.forEach((edge, n) => y.set(edge, next + (floor * (n + 0.5)) / weak.length));
    const height = Math.max(pitch, next + floor - top);
    bands.push({ layer, top, height });
    top += height;
  }
  return { y, bands, bottom: top };
}

export function layOut(panel, labelled, room) {
  const named = panel.strongest.slice(0, labelled).map((row) => panel.edges[row]);
  const { positions, column } = columnsOf(panel, named);
  const names = positions.map((at) => {
    if (at === null) return "⋯";
    const name = axisName(panel, at);
    return [...name].length > LONGEST_TOKEN ? `(token ${at})` : name;
  });

  const labelWidth = (mark) => {
    const label = withWord(mark.isMlp ? "MLP" : headOf(mark), mark.says);
    return Math.max(LEAST_LABEL, 12 + widthOf(label));
  };
  const right = Math.max(LEAST_LABEL, ...[...named, ...panel.mlps].map(labelWidth));
  const step = Math.max(LEAST_STEP, (room - LEFT - right) / (positions.length - 0.5));
  // The names are slanted, so a long one near the start needs room on the left.
  const overhangs = names.map((name, index) => 0.58 * widthOf(name) - step * (index + 0.5));
  const left = Math.max(LEFT, ...overhangs);
  const xOf = (index) => left + step * (index + 0.5);
  const x = (at) => xOf(column[at]);

  const spanOf = (edge) => [x(edge.key) - 6, x(edge.query) + labelWidth(edge)];
  const tight = stack(panel, named, spanOf, LANE).bottom;
  const stacked = stack(panel, named, spanOf, LANE * Math.max(1, LEAST_HEIGHT / tight));
  return {
    ...stacked,
    positions,
    names,
    xOf,
    x,
    step,
    named: new Set(named),
    width: xOf(positions.length - 1) + right,
    height: stacked.bottom + 18 + 0.82 * Math.max(...names.map(widthOf)),
  };
}
