// The viewer, for a saved page, a notebook's output and the explorer. It keeps what is chosen and
// what is selected, and has the other modules draw that. `data.py` says what a page's data holds.

import { cardOf, help, placeCard } from "./card.js";
import { answerTokens, chooser, introduction, promptLine } from "./header.js";
import { layOut } from "./layout.js";
import { prepared, section } from "./panel.js";
import { drawAxes, drawLink, drawMark, legend } from "./picture.js";
import { fill, make, refill, unpack } from "./text.js";

// Complete a choice, and put right any number that is out of range, as one from a link may be.
function completed(page, wanted) {
  const among = (list, at) => Number.isInteger(at) && at in list ? at : 0;
  const prompt = among(page.entries, wanted.prompt);
  const entry = page.entries[prompt];
  const vary = among(entry.scenes, wanted.vary);
  const token = among(entry.scenes[vary], wanted.token);
  const { panels } = entry.scenes[vary][token];
  const opening = panels.findIndex((panel) => panel.model === entry.opens_on);
  return { prompt, vary, token, model: among(panels, wanted.model) || Math.max(1, opening) };
}

// A link, such as #prompt=3&vary=1&token=1&model=2, counts from 1.
function choiceInLink() {
  const given = [...new URLSearchParams(location.hash.slice(1))];
  return Object.fromEntries(given.map(([name, value]) => [name, value - 1]));
}

function linkTo(choice) {
  return Object.entries(choice).map(([name, at]) => `${name}=${at + 1}`).join("&");
}

// The explorer gives `actions`: `toggle(side, row)`, `vary(word, adds)` and `token(index)`.
export function mount(element, { actions = null, hasLinks = false } = {}) {
  const state = { page: null, choice: {}, scene: null, panels: [], selected: null, labelled: 24 };
  const header = make("div.header");
  const stage = make("div.panels");
  const card = make("aside.card", {
    "aria-live": "polite",
    "aria-label": "The selected arrow or square",
    onkeydown: (event) => event.key === "Escape" && select(null),
  });
  const slider = make("input", {
    type: "range",
    min: 4,
    max: 120,
    step: 4,
    value: state.labelled,
    oninput() {
      state.labelled = Number(slider.value);
      drawPictures();
    },
  });
  const body = make("div.body", {}, stage, card);
  const controls = make("label.controls", {}, "Labelled arrows", slider);
  const content = make("div", { hidden: true }, header, body, legend(), controls);
  const root = make(
    actions ? "div.view.live" : "div.view",
    { "data-lm-suppress-shortcuts": true },
    introduction(),
    content,
  );
  fill(element, root);

  function selection() {
    for (const panel of state.panels) {
      const mark = panel.marks.find(({ id }) => id === state.selected);
      if (mark) return { panel, mark };
    }
    return {};
  }

  function select(mark, { scrolls = true } = {}) {
    const focused = card.contains(document.activeElement) && selection().panel;
    state.selected = mark?.id ?? null;
    if (scrolls) mark?.node.scrollIntoView({ block: "nearest", inline: "nearest" });
    if (focused) focused.frame.focus({ preventScroll: true });
    highlight();
    card.scrollTop = 0;
    followMark();
  }

  function followMark() {
    const { mark } = selection();
    if (mark) placeCard(card, body, mark.node);
  }

  function toggle(panel, mark) {
    if (!mark.isMlp && !panel.is_rough) actions?.toggle(panel.side, mark.row);
  }

  function onKey(panel, event) {
    const last = panel.marks.length - 1;
    const at = panel.marks.findIndex(({ id }) => id === state.selected);
    const [next, before] = [Math.min(last, at + 1), Math.max(0, at - 1)];
    const moves = { ArrowDown: next, ArrowRight: next, ArrowUp: before, ArrowLeft: before };
    Object.assign(moves, { Home: 0, End: last, Escape: -1 });
    if (event.key in moves) select(panel.marks[moves[event.key]]);
    else if (["Enter", " "].includes(event.key) && at >= 0) toggle(panel, panel.marks[at]);
    else return;
    event.preventDefault();
    event.stopPropagation();
  }

  function drawPictures(scrolled = new Map()) {
    for (const panel of state.panels.filter(({ frame }) => frame)) {
      const layout = panel.layout = layOut(panel, state.labelled, panel.frame.clientWidth - 2);
      for (const mark of panel.marks) {
        mark.node = drawMark(panel, mark, layout);
        mark.node.addEventListener("click", (event) => {
          event.stopPropagation();
          select(mark, { scrolls: false });
        });
      }
      panel.linkLayer = make("g");
      const size = { width: layout.width, height: layout.height };
      const marks = panel.marks.map(({ node }) => node).toReversed(); // the strongest on top
      const layers = [drawAxes(panel, layout), panel.linkLayer, marks];
      fill(panel.frame, make("svg", { ...size, onclick: () => select(null) }, layers));
      panel.frame.scrollLeft = scrolled.get(panel.side) ?? panel.frame.scrollWidth;
    }
    highlight();
  }

  function highlight() {
    const { panel: own, mark: selected } = selection();
    for (const panel of state.panels.filter(({ frame }) => frame)) {
      const ends = (link) => [panel.edges[link.source], panel.edges[link.target]];
      const isShown = panel === own
        ? (link) => ends(link).includes(selected)
        : (link) => link.direct && ends(link).every((edge) => panel.layout.named.has(edge));
      const shown = panel.links.filter(isShown);
      const lit = new Set([selected, ...shown.flatMap(ends)]);
      for (const mark of panel.marks) {
        mark.node.classList.toggle("sc-dim", panel === own && !lit.has(mark));
        mark.node.classList.toggle("sc-lit", panel === own && lit.has(mark));
        mark.node.classList.toggle("sc-selected", mark === selected);
      }
      fill(panel.linkLayer, shown.map((link) => drawLink(panel, link, panel.layout)));
    }

    // The prompt's words are those of the first panel's tokens.
    const first = state.panels.find(({ tokens }) => tokens);
    const isAlike = own && `${own.tokens}` === `${first.tokens}`;
    const used = isAlike ? [selected.key, selected.query, selected.position] : [];
    for (const word of header.querySelectorAll("[data-at]")) {
      const isUsed = word.dataset.at.split(" ").some((at) => used.includes(Number(at)));
      word.classList.toggle("sc-marked", isUsed);
    }

    card.classList.toggle("sc-open", Boolean(selected));
    if (!selected) {
      card.removeAttribute("style");
      return fill(card, help(actions));
    }
    const cardActions = { select, toggle: actions && ((mark) => toggle(own, mark)) };
    refill(card, cardOf(state.scene, state.panels, own, selected, cardActions));
  }

  function draw() {
    const { page, choice } = state;
    const entry = page.entries[choice.prompt];
    const scene = entry.scenes[choice.vary][choice.token];
    const isSame = scene.text === state.scene?.text;
    const scrolled = new Map(isSame ? state.panels.map((p) => [p.side, p.frame?.scrollLeft]) : []);
    if (!isSame) state.selected = null;
    state.scene = scene;
    state.panels = scene.panels
      .map((panel, side) => prepared(panel, side, page))
      .filter(({ side }) => !entry.opens_on || side === 0 || side === choice.model);

    const answer = scene.answer?.length > 0 &&
      answerTokens(scene.answer, scene.token, actions.token);
    refill(header, chooser(page, choice, choose), promptLine(scene, actions?.vary), answer);
    const sections = state.panels.map((panel) => {
      const node = section(scene, panel);
      panel.frame = node.querySelector(".sc-frame");
      panel.frame?.addEventListener("keydown", (event) => onKey(panel, event));
      return node;
    });
    // While the pictures are empty the page would be shorter, and a browser would scroll it.
    stage.style.minHeight = `${stage.offsetHeight}px`;
    refill(stage, sections);
    body.classList.toggle("sc-single", sections.length === 1);
    drawPictures(scrolled);
    if (!isSame || !actions) stage.style.minHeight = "";
  }

  function choose(wanted) {
    Object.assign(state, { choice: completed(state.page, wanted), selected: null });
    if (hasLinks) history.replaceState(null, "", `#${linkTo(state.choice)}`);
    draw();
  }

  let width = 0;
  new ResizeObserver(() => {
    if (stage.clientWidth === width) return;
    width = stage.clientWidth;
    drawPictures();
    followMark();
  }).observe(stage);
  // A card follows when the page scrolls, unless it is as wide as the page and would jump about.
  document.addEventListener("scroll", ({ target }) => {
    if (target.contains(root) && card.offsetWidth < body.offsetWidth - 1) followMark();
  }, { capture: true, passive: true });
  if (hasLinks) addEventListener("hashchange", () => choose(choiceInLink()));

  return {
    content,
    show(page) {
      content.hidden = !page.entries;
      if (!page.entries) return Object.assign(state, { panels: [], scene: null });
      Object.assign(state, { page, choice: completed(page, hasLinks ? choiceInLink() : {}) });
      draw();
    },
  };
}

export async function showPacked(selector, packed, options) {
  const page = JSON.parse(new TextDecoder().decode(await unpack(packed)));
  for (const element of document.querySelectorAll(selector)) mount(element, options).show(page);
}
