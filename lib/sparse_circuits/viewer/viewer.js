// The viewer of traces, for a saved page, a notebook's output and the explorer.
// A user's text only ever enters the page as a text node.

const MOST_TOKENS = 32; // beyond which tokens that no labelled arrow uses are left out
const LANE = 13; // pixels of height for a labelled arrow
const MARGIN = { left: 30, right: 84, bottom: 66 };
const SVG = /^(svg|g|path|rect|circle|text|title)$/;

function make(spec, attributes = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = SVG.test(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  node.classList.add(...classes.map((name) => `sc-${name}`));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false) node.setAttribute(name, value);
  }
  fill(node, ...children);
  return node;
}

function fill(node, ...children) {
  node.replaceChildren(...children.flat(2).filter(Boolean));
}

const button = (text, onclick, more = {}) =>
  make("button", { type: "button", onclick, ...more }, text);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const percent = (x) => `${(100 * x).toFixed(Math.abs(x) < 0.1 ? 1 : 0)}%`;
const headOf = (edge) => `${edge.layer}.${edge.head}`;
const visible = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "⇥").replace(/\p{Cc}/gu, "�");
const bare = (text) => visible(text).trim() || "␣";
const clipped = (text, most) =>
  [...text].length > most ? `${[...text].slice(0, most - 1).join("")}…` : text;
const word = (text) => make("bdi.word", {}, bare(text));

function rowsOf(columns) {
  const names = Object.keys(columns);
  return columns[names[0]].map((_, row) => ({
    row,
    ...Object.fromEntries(names.map((name) => [name, columns[name][row]])),
  }));
}

function tokenAt(panel, at) {
  const [clean, corrupt] = [panel.tokens[at], panel.corrupt_tokens[at]];
  if (at === 0 && /^<.+>$/.test(clean)) return "(start)";
  return clean === corrupt ? bare(clean) : `${bare(clean)} / ${bare(corrupt)}`;
}

// Where everything goes: a column for each token, and a lane for each labelled arrow.

function columnsOf(panel, named) {
  const length = panel.tokens.length;
  const used = new Set([0, length - 1, ...named.flatMap((edge) => [edge.key, edge.query])]);
  const positions = []; // of each column; null stands for tokens that are left out
  const column = panel.tokens.map((_, at) => {
    if (length <= MOST_TOKENS || used.has(at)) positions.push(at);
    else if (positions.at(-1) !== null) positions.push(null);
    return positions.length - 1;
  });
  return { positions, column };
}

function layOut(panel, labelled, room, pitch = LANE) {
  const isNamed = (edge) => edge.row < labelled || edge.off;
  const { positions, column } = columnsOf(panel, panel.edges.filter(isNamed));
  const step = Math.max(15, (room - MARGIN.left - MARGIN.right) / (positions.length - 0.5));
  const xOf = (index) => MARGIN.left + step * (index + 0.5);
  const x = (at) => xOf(column[at]);
  const y = new Map();
  const bands = [];
  let top = 4;
  for (let layer = panel.layers - 1; layer >= 0; layer--) {
    const own = panel.edges.filter((edge) => edge.layer === layer);
    const lanes = [];
    for (const edge of own.filter(isNamed)) {
      const span = [x(edge.key) - 6, x(edge.query) + (edge.says || edge.off ? MARGIN.right : 38)];
      let lane = lanes.findIndex((taken) => taken.every(([a, b]) => b < span[0] || a > span[1]));
      if (lane < 0) lane = lanes.push([]) - 1;
      lanes[lane].push(span);
      y.set(edge.row, top + pitch * (lane + 0.5));
    }
    const weak = own.filter((edge) => !isNamed(edge));
    const floor = Math.min(pitch, 2 * weak.length);
    const start = top + pitch * lanes.length;
    weak.forEach((edge, n) => y.set(edge.row, start + (floor * (n + 0.5)) / weak.length));
    const height = Math.max(pitch, pitch * lanes.length + floor);
    bands.push({ layer, top, height });
    top += height;
  }
  const width = xOf(positions.length - 1) + MARGIN.right;
  return { positions, xOf, x, y, bands, isNamed, width, bottom: top };
}

// The picture of one trace.

function drawAxes(panel, { positions, xOf, bands, width, bottom }) {
  const isCut = positions.includes(null);
  const layers = bands.map(({ layer, top, height }) => [
    layer % 2 && make("rect.band", { y: top, width, height }),
    make("text.layer", { x: 18, y: top + height / 2 }, `${layer}`),
  ]);
  const tokens = positions.map((at, index) => {
    const text = at === null ? "…" : clipped(tokenAt(panel, at), 11);
    const transform = `translate(${xOf(index) + 3} ${bottom + 9}) rotate(-55)`;
    const differs = at !== null && panel.tokens[at] !== panel.corrupt_tokens[at];
    return [
      at !== null && make("path.grid", { d: `M${xOf(index)} 4V${bottom}` }),
      make(
        differs ? "text.token.differs" : "text.token",
        { transform },
        isCut && at !== null ? `${text} (${at})` : text,
        make(
          "title",
          {},
          at === null ? "Tokens left out" : `${tokenAt(panel, at)}, position ${at}`,
        ),
      ),
    ];
  });
  return make("g", { "aria-hidden": true }, layers, tokens);
}

function drawEdge(panel, edge, layout, onclick) {
  const [from, to, y] = [layout.x(edge.key), layout.x(edge.query), layout.y.get(edge.row)];
  const size = 1 + 4.5 * Math.min(1, Math.abs(edge.effect)) ** 0.6;
  const tip = 2.5 + size / 2;
  const shape = edge.key === edge.query
    ? [make("circle.line", { cx: to, cy: y, r: tip + 0.5, "stroke-width": 0.6 + size / 3 })]
    : from === to // both ends are among the tokens that are left out
    ? [make("circle.end", { cx: to, cy: y, r: 1.5 })]
    : [
      make("path.line", { d: `M${from} ${y}H${to - 2 * tip + 1}`, "stroke-width": size }),
      make("circle.end", { cx: from, cy: y, r: 1 + size / 2 }),
      make("path.end", { d: `M${to} ${y}l${-2 * tip} ${-tip}v${2 * tip}z` }),
    ];
  const said = edge.off ? " ✕ off" : edge.says && ` “${clipped(edge.says.split(", ")[0], 7)}”`;
  const isNamed = layout.isNamed(edge);
  const reach = isNamed ? LANE : 4;
  const kinds = [
    edge.effect < 0 && "against",
    !edge.open && "closed",
    edge.off && "off",
    !isNamed && "weak",
  ];
  const [reader, read] = [tokenAt(panel, edge.query), tokenAt(panel, edge.key)];
  return make(
    ["g.edge", ...kinds.filter(Boolean)].join("."),
    { onclick, "data-row": edge.row },
    make("title", {}, `${headOf(edge)}: ${reader} ${edge.open ? "reads" : "is closed to"} ${read}`),
    make("rect.target", {
      x: from - 6,
      y: y - reach / 2,
      width: to - from + (isNamed ? 38 : 12),
      height: reach,
    }),
    shape,
    make("text.label", { x: to + 8, y }, headOf(edge) + said),
  );
}

function drawLink(panel, link, { x, y }) {
  const [source, target] = [panel.edges[link.source], panel.edges[link.target]];
  const isAtKey = link.kind === "what" || (source.query <= target.key && target.key < target.query);
  const [x0, y0] = [x(source.query), y.get(source.row)];
  const [x1, y1] = [isAtKey ? x(target.key) : x(target.query) - 5, y.get(target.row)];
  const bend = Math.min(x0, x1) - (link.kind === "why" ? 10 : 16) - (y0 - y1) / 12;
  return make(`path.link.${link.kind}`, { d: `M${x0} ${y0}Q${bend} ${(y0 + y1) / 2} ${x1} ${y1}` });
}

function predictions(title, rows) {
  const lines = rows.slice(0, 3).map(([token, probability]) =>
    make("li", { style: `--sc-share: ${100 * probability}%` }, word(token), percent(probability))
  );
  return make("div.top", {}, make("h4", {}, title), make("ol", {}, lines));
}

function summary(panel) {
  if (!panel.needs_attention) return "Attention is not needed: the trace is empty.";
  const off = panel.edges.filter((edge) => edge.off).length;
  const without = `${percent(panel.without)} ${panel.has_twin ? "is left" : "probability"}`;
  return [
    make("b", {}, count(panel.edges.length, "attention edge")),
    off > 0 && make("b.warning", {}, ` (${off} switched off)`),
    `: ${percent(panel.explained)} of ${visible(panel.answer)}, with a stability of `,
    `${panel.stability.toFixed(2)}. Without them: ${without}. `,
    `MLPs write ${percent(panel.mlp_share)} of the logit.`,
  ];
}

function legend(isLive) {
  const arrow = [make("path.line", { d: "M2 7H20", "stroke-width": 2.5 }), "M28 7l-8 -4v8z"];
  const mark = (kind, text, shape) =>
    make("li", {}, make("svg", { width: 30, height: 14 }, make(kind, {}, shape)), text);
  const arrowMark = (kind, text) =>
    mark(`g.edge${kind}`, text, [arrow[0].cloneNode(), make("path.end", { d: arrow[1] })]);
  const linkMark = (kind, text) =>
    mark("g", text, make(`path.link.${kind}`, { d: "M2 12Q8 2 28 2" }));
  return make(
    "ul.legend",
    { "aria-label": "Legend" },
    arrowMark("", "from a token to its reader; wider matters more"),
    arrowMark(".against", "works against the prediction"),
    arrowMark(".weak", "weaker, with no label"),
    arrowMark(".closed", "matters by being closed"),
    arrowMark(".off", isLive ? "switched off" : "was switched off"),
    mark("g.edge", "a token reads itself", make("circle.line", { cx: 15, cy: 7, r: 4 })),
    linkMark("why", "decides where another looks"),
    linkMark("what", "decides what another carries"),
    make("li", {}, make("b", {}, "9.6 “Mary”"), "layer.head, and the word that it promotes"),
    make("li", {}, make("b", {}, "…"), "tokens left out"),
  );
}

// The card of one attention edge.

async function paint(canvas, packed, edge) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const levels = new Uint8Array(await new Response(stream).arrayBuffer());
  const length = Math.floor(Math.sqrt(2 * levels.length));
  const cell = Math.ceil(280 / length);
  canvas.width = canvas.height = cell * length;
  const pen = canvas.getContext("2d");
  pen.fillStyle = "#3f86dd";
  for (let query = 0, index = 0; query < length; query++) {
    for (let key = 0; key <= query; key++, index++) {
      pen.globalAlpha = levels[index] && 0.06 + (0.94 * levels[index]) / 255;
      pen.fillRect(cell * key, cell * query, cell, cell);
    }
  }
  const pad = Math.max(0, (16 - cell) / 2);
  Object.assign(pen, { globalAlpha: 1, strokeStyle: "#e8590c", lineWidth: 3 });
  pen.strokeRect(cell * edge.key - pad, cell * edge.query - pad, cell + 2 * pad, cell + 2 * pad);
}

function patterns(panels, edge) {
  const figures = panels.filter((panel) => headOf(edge) in panel.patterns).map((panel) => {
    const label = `The pattern of head ${headOf(edge)} in ${panel.model}`;
    const canvas = make("canvas", { role: "img", "aria-label": label });
    paint(canvas, panel.patterns[headOf(edge)], edge);
    return make("figure", {}, canvas, make("figcaption", {}, panel.model));
  });
  const note = "Rows read columns. A blank cell is closed, and the box is this attention edge.";
  return make("div", {}, make("div.patterns", {}, figures), make("p.note", {}, note));
}

function linked(panel, title, links, end, select) {
  const strongest = links.toSorted((a, b) => b.direct - a.direct || b.change - a.change).slice(
    0,
    6,
  );
  const buttons = strongest.map((link) => {
    const other = panel.edges[link[end]];
    const tokens = `${tokenAt(panel, other.key)} → ${tokenAt(panel, other.query)}`;
    const hint = `${tokens}; the change is ${percent(link.change)}`;
    return button(headOf(other), () => select(other.row), { title: hint, class: "sc-chip" });
  });
  const more = links.length > 6 && ` and ${links.length - 6} more`;
  return links.length > 0 && make("p", {}, `${title} `, buttons, more);
}

function facts(panel, edge, select) {
  const fact = (name, title, value) =>
    value !== null && [make("dt", {}, title), make("dd", { "data-fact": name }, value)];
  const place = (at) => [word(tokenAt(panel, at)), ` (${at})`];
  const into = (kind) => panel.links.filter((l) => l.target === edge.row && l.kind === kind);
  const onwards = new Map(
    panel.links.filter((l) => l.source === edge.row).map((l) => [l.target, l]),
  );
  const outcome = panel.has_twin ? "Explained" : `Probability of “${bare(panel.prediction)}”`;
  return make(
    "div",
    {},
    make("h3", {}, `Head ${headOf(edge)} in ${panel.model}`, edge.off && " (switched off)"),
    make("p", {}, place(edge.query), edge.open ? " reads " : " is closed to ", place(edge.key)),
    make(
      "dl",
      {},
      fact("weight", "Attention weight", edge.weight.toFixed(2)),
      fact("says", "It says", edge.says || null),
      fact("effect", "Share of the effect", percent(edge.effect)),
      fact(
        "direct",
        "Direct share of the logit",
        edge.direct === null ? null : percent(edge.direct),
      ),
      fact(
        "without",
        `${outcome}, in the trace without it`,
        edge.without === null ? null : percent(edge.without),
      ),
    ),
    linked(panel, "Where it looks depends on", into("why"), "source", select),
    linked(panel, "What it carries depends on", into("what"), "source", select),
    linked(panel, "It changes", [...onwards.values()], "target", select),
    edge.without === null &&
      make("p.note", {}, `Only the strongest ${panel.most_read} were removed in turn.`),
  );
}

// The viewer. With `actions`, attention edges can be switched off.

export function mount(element, actions = null) {
  const state = { prompts: [], prompt: 0, panels: [], selected: null, labelled: 24 };
  const header = make("div.header");
  const stage = make("div.panels");
  const card = make("aside.card", {
    "aria-live": "polite",
    "aria-label": "The selected attention edge",
  });
  const clickSwitches = make("input", { type: "checkbox", checked: true });
  const slider = make("input", {
    type: "range",
    min: 4,
    max: 120,
    step: 4,
    value: state.labelled,
    oninput() {
      state.labelled = Number(slider.value);
      drawPanels();
    },
  });
  const controls = make(
    "div.controls",
    {},
    make("label", {}, "Labelled arrows", slider),
    actions && make("label", {}, clickSwitches, "A click switches an arrow off or on"),
  );
  const body = make(
    "div",
    {},
    header,
    make("div.body", {}, stage, card),
    controls,
    legend(actions),
  );
  const root = make("div.view", { "data-lm-suppress-shortcuts": true }, body);
  fill(element, root);

  function toggle(panel, row) {
    actions?.toggle(panel.side, row);
  }

  function select(panel, row) {
    state.selected = row === null ? null : { side: panel.side, row };
    highlight();
    panel.nodes[row]?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  function onKey(panel, event) {
    const last = panel.edges.length - 1;
    const row = state.selected?.side === panel.side ? state.selected.row : -1;
    const [next, before] = [Math.min(last, row + 1), Math.max(0, row - 1)];
    const moves = { ArrowDown: next, ArrowRight: next, ArrowUp: before, ArrowLeft: before };
    Object.assign(moves, { Home: 0, End: last, Escape: null });
    if (event.key in moves && last >= 0) select(panel, moves[event.key]);
    else if (["Enter", " "].includes(event.key) && row >= 0) toggle(panel, row);
    else return;
    event.preventDefault();
    event.stopPropagation();
  }

  // A small trace is spread out, towards the height of the tallest.
  function drawPanels() {
    const fit = (panel, pitch) => layOut(panel, state.labelled, panel.frame.clientWidth - 2, pitch);
    const heights = state.panels.map((panel) => fit(panel).bottom);
    const wanted = Math.min(540, Math.max(300, ...heights));
    state.panels.forEach((panel, n) => {
      panel.layout = fit(panel, LANE * Math.max(1, wanted / heights[n]));
      drawPanel(panel, panel.layout);
    });
    highlight();
  }

  function drawPanel(panel, layout) {
    panel.nodes = panel.edges.map((edge) =>
      drawEdge(panel, edge, layout, (event) => {
        event.stopPropagation();
        select(panel, edge.row);
        if (clickSwitches.checked) toggle(panel, edge.row);
      })
    );
    panel.linkLayer = make("g");
    const size = {
      width: layout.width,
      height: layout.bottom + MARGIN.bottom + (layout.positions.includes(null) ? 26 : 0),
    };
    const layers = [drawAxes(panel, layout), panel.linkLayer, panel.nodes.toReversed()];
    fill(panel.frame, make("svg", { ...size, onclick: () => select(panel, null) }, layers));
    panel.frame.scrollLeft = panel.frame.scrollWidth;
  }

  function highlight() {
    for (const panel of state.panels) {
      const row = state.selected?.side === panel.side ? state.selected.row : null;
      const isShown = row === null
        ? (link) => link.direct && Math.max(link.source, link.target) < state.labelled
        : (link) => link.source === row || link.target === row;
      const links = panel.links.filter(isShown);
      const lit = new Set([row, ...links.flatMap((link) => [link.source, link.target])]);
      panel.nodes.forEach((node, at) => {
        node.classList.toggle("sc-dim", row !== null && !lit.has(at));
        node.classList.toggle("sc-lit", row !== null && lit.has(at));
        node.classList.toggle("sc-selected", at === row);
      });
      fill(panel.linkLayer, links.map((link) => drawLink(panel, link, panel.layout)));
    }
    drawCard();
  }

  function drawCard() {
    const panel = state.panels.find(({ side }) => side === state.selected?.side);
    const edge = panel?.edges[state.selected.row];
    if (card.contains(document.activeElement)) panel?.frame.focus({ preventScroll: true });
    header.querySelectorAll("[data-at]").forEach((token, at) => {
      token.classList.toggle("sc-marked", at === edge?.key || at === edge?.query);
    });
    if (!edge) {
      const keys =
        "With the keyboard, Tab to a picture, and go through its arrows, strongest first, " +
        `with the arrow keys.${actions ? " Enter switches one off or on." : ""} Escape clears.`;
      const text =
        "An attention edge is one token reading one token through one head. Layers rise " +
        "upwards. Click an arrow to see what it says, and why it looks there.";
      return fill(card, make("div", {}, make("p", {}, text), make("p.note", {}, keys)));
    }
    const details = facts(panel, edge, (row) => select(panel, row));
    const action = edge.off ? "Switch it on" : "Switch it off";
    if (actions) details.append(button(action, () => toggle(panel, edge.row)));
    fill(card, details, patterns(state.panels, edge));
  }

  function section(panel) {
    panel.frame = make("div.frame", {
      tabindex: 0,
      role: "application",
      "aria-label": `The trace of ${panel.model}. The arrow keys go through its attention edges.`,
      onkeydown: (event) => onKey(panel, event),
    });
    const isCut = panel.edges.some((edge) => edge.off);
    return make(
      "section.panel",
      { "aria-label": panel.model },
      make("h3", {}, panel.model),
      make("p.summary", {}, summary(panel)),
      make(
        "div.tops",
        {},
        predictions(isCut ? "All that are on" : "Whole model", panel.top.whole),
        predictions(isCut ? "Rest of the trace" : "Only the trace", panel.top.trace),
      ),
      panel.frame,
    );
  }

  function chooser() {
    const options = state.prompts.map(({ text }, index) =>
      make("option", { selected: index === state.prompt }, visible(text).slice(0, 110))
    );
    const menu = make("select", {
      "aria-label": "Prompt",
      onchange() {
        Object.assign(state, { prompt: menu.selectedIndex, selected: null });
        drawPrompt();
      },
    }, options);
    return make("label.chooser", {}, count(options.length, "prompt"), menu);
  }

  function drawPrompt() {
    const focused = state.panels.find(({ frame }) => frame === document.activeElement)?.side;
    state.panels = state.prompts[state.prompt].panels.map((panel, side) => ({
      side,
      ...panel,
      edges: rowsOf(panel.edges),
      links: rowsOf(panel.links),
    }));
    const [first] = state.panels;
    const tokens = first.tokens.map((token, at) =>
      make(
        "bdi",
        { "data-at": at, title: `position ${at}` },
        at ? visible(token) : tokenAt(first, 0),
      )
    );
    const twin = visible(first.corrupt_tokens.slice(1).join(""));
    fill(header.lastChild, tokens, first.has_twin && make("div.note", {}, `Its twin: ${twin}`));
    header.lastChild.scrollTop = header.lastChild.scrollHeight;
    fill(stage, state.panels.map(section));
    drawPanels();
    state.panels.find(({ side }) => side === focused)?.frame.focus({ preventScroll: true });
  }

  let width = 0;
  new ResizeObserver(() => {
    if (Math.abs(width - (width = stage.clientWidth)) < 1) return;
    drawPanels();
  }).observe(stage);

  return {
    root,
    show(prompts) {
      body.hidden = !prompts.length;
      Object.assign(state, { prompts, prompt: 0 });
      if (!prompts.length) return Object.assign(state, { panels: [], selected: null });
      fill(header, prompts.length > 1 && chooser(), make("div.prompt", { tabindex: 0 }));
      drawPrompt();
    },
  };
}

// The explorer, as a widget. All that it shows lives in the kernel, and so outlasts a reload.

function render({ model, el }) {
  const send = (action, more = {}) => model.send({ action, ...more });
  const viewer = mount(el, { toggle: (side, row) => send("toggle", { side, row }) });
  const fields = {};
  const field = (name, title, tag = "input") => {
    fields[name] = make(tag, { rows: 1, "aria-label": title, spellcheck: "false", onkeydown });
    return make(`label.${name}`, {}, title, fields[name]);
  };
  const trace = () => {
    const typed = Object.entries(fields).map(([name, { value }]) => [name, value]);
    send("trace", Object.fromEntries(typed));
  };
  function onkeydown(event) {
    event.stopPropagation();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    trace();
  }
  const optional = make(
    "details",
    {},
    make("summary", {}, "A twin and answers (optional)"),
    make(
      "div.row",
      {},
      field("corrupt", "Twin with as many tokens", "textarea"),
      field("answer", "Answer"),
      field("wrong_answer", "Wrong answer"),
    ),
  );
  const stop = button("Stop", () => send("stop"));
  const restore = button("Restore all", () => send("restore"));
  const save = button("Save", () => send("save"));
  const messages = make("div.messages");
  const prompt = field("prompt", "Prompt", "textarea");
  const row = make("div.row", {}, prompt, button("Trace", trace), stop, restore, save);
  viewer.root.prepend(make("div.form", {}, row, optional, messages));
  el.classList.add("mathjax_ignore", "tex2jax_ignore");

  const updates = {
    asked(asked) {
      for (const [name, input] of Object.entries(fields)) input.value = asked[name] ?? "";
      optional.open ||= Object.keys(asked).length > 1;
    },
    panels(panels) {
      viewer.show(panels.length ? [{ panels }] : []);
      restore.disabled = !panels.some(({ edges }) => edges.off?.includes(true));
      save.disabled = !panels.length;
    },
    status({ progress, notes = [], errors = [] }) {
      stop.disabled = !progress;
      fill(
        messages,
        make("p.note", { role: "status" }, [progress, ...notes].filter(Boolean).join(" ")),
        errors.map((error) => make("p.error", { role: "alert" }, error)),
      );
    },
  };
  for (const [name, update] of Object.entries(updates)) {
    update(model.get(name));
    model.on(`change:${name}`, () => update(model.get(name)));
  }
}

export default { render };
