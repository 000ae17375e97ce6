// The explorer's widget: the viewer, under a form. All that it shows lives in the kernel, and so
// outlasts a reload. `notebook/explorer.py` is the other half.

import { button, fill, make, menu, refill } from "./text.js";
import { mount } from "./viewer.js";

const PATIENCE = 3000; // milliseconds for the kernel to confirm a message
const POLL = 700; // milliseconds between two requests for news
const SILENT = "The kernel does not answer. It may be busy with a cell. If it was restarted, run " +
  "the notebook’s cells again.";

// The kernel confirms each message. `onChange` is called when it falls silent, or answers again.
function connect(model, onChange) {
  let timer = null; // set while a message is not confirmed
  const kernel = {
    isSilent: false,
    send(action, more = {}) {
      // A request for news may wait behind a running cell, which is no cause for alarm.
      if (action !== "poll") timer ??= setTimeout(() => setSilent(true), PATIENCE);
      kernel.isAwaited = true;
      try {
        model.send({ action, ...more });
      } catch {
        setSilent(true); // its channel is closed
      }
    },
  };
  function setSilent(isSilent) {
    if (kernel.isSilent === isSilent) return;
    kernel.isSilent = isSilent;
    onChange();
  }
  model.on("msg:custom", () => {
    clearTimeout(timer);
    timer = null;
    kernel.isAwaited = false;
    setSilent(false);
  });
  return kernel;
}

function render({ model, el }) {
  const kernel = connect(model, showMessages);
  const viewer = mount(el, {
    actions: {
      toggle: (side, row) => kernel.send("toggle", { side, row }),
      token: (token) => kernel.send("token", { token }),
      vary(word, adds) {
        const varied = model.get("page").entries[0].scenes[0][0].words.filter((w) => w.varied);
        const others = varied.filter((other) => other.at[0] !== word.at[0]);
        const isAlone = word.varied && !others.length;
        const own = isAlone || (adds && word.varied) ? [] : [word];
        const positions = [...(adds ? others : []), ...own].flatMap(({ at }) => at);
        kernel.send("vary", { positions });
      },
    },
  });

  const fields = {};
  function field(name, title, tag = "input") {
    const handlers = { onkeydown, oninput: showMessages };
    fields[name] = make(tag, { rows: 1, "aria-label": title, spellcheck: "false", ...handlers });
    return make(`label.field`, {}, title, fields[name]);
  }
  const chat = make("input", { type: "checkbox" });
  function trace() {
    const typed = Object.entries(fields).map(([name, { value }]) => [name, value]);
    kernel.send("trace", { ...Object.fromEntries(typed), chat: chat.checked });
  }
  // Enter traces, also with Shift, as in a notebook's cell. With Alt it breaks the line.
  function onkeydown(event) {
    event.stopPropagation();
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    const input = event.target;
    if (!event.altKey) trace();
    else input.setRangeText("\n", input.selectionStart, input.selectionEnd, "end");
  }
  function dropSpace() {
    for (const input of [fields.prompt, fields.corrupt]) {
      input.value = input.value.replace(/ +$/, "");
    }
    showMessages();
    trace();
  }

  const stop = button("Stop", () => kernel.send("stop"));
  const restore = button("Restore all", () => kernel.send("restore"));
  const save = button("Save", () => kernel.send("save"));
  const prompt = field("prompt", "Prompt", "textarea");
  const optional = make(
    "details",
    {},
    make("summary", {}, "A corrupt prompt and answers (optional)"),
    make(
      "div.row",
      {},
      field("corrupt", "Corrupt prompt, with as many tokens", "textarea"),
      field("answer", "Answer"),
      field("wrong_answer", "Wrong answer"),
    ),
  );
  const [settings, messages] = [make("div.chooser"), make("div.messages")];
  const row = make("div.row", {}, prompt, button("Trace", trace), stop, restore, save);
  viewer.content.before(
    make("div.form", {}, row, make("div.row", {}, optional, settings), messages),
  );
  el.classList.add("mathjax_ignore", "tex2jax_ignore");

  function showMessages() {
    const { progress, notes = [], errors = [] } = model.get("status");
    const space = !chat.checked && /\S +$/.test(fields.prompt.value) && make(
      "p.space",
      {},
      "The prompt ends in a space (␣). That is a token of its own, which a model seldom sees. ",
      button("Drop the space", dropSpace),
    );
    const alerts = kernel.isSilent ? [SILENT] : errors;
    stop.disabled = !progress;
    fill(
      messages,
      alerts.map((text) => make("p.error", { role: "alert" }, text)),
      space,
      make("p.note", { role: "status" }, [progress, ...notes].filter(Boolean).join(" ")),
    );
  }

  const updates = {
    asked(asked) {
      for (const [name, input] of Object.entries(fields)) input.value = asked[name] ?? "";
      chat.checked = asked.chat;
      optional.open ||= Boolean(asked.corrupt || asked.answer);
      showMessages();
    },
    offers({ names, chosen, can_chat }) {
      const choose = (at) => kernel.send("choose", { name: names[at] });
      refill(
        settings,
        can_chat && make("label.menu", {}, chat, "Ask it as a chat"),
        names.length > 1 && menu("Sparse model", names, names.indexOf(chosen), choose),
      );
    },
    page(page) {
      viewer.show(page);
      const panels = page.entries?.[0].scenes[0][0].panels ?? [];
      restore.disabled = !panels.some(({ edges }) => edges?.off?.includes(true));
      save.disabled = !panels.some(({ edges }) => edges);
    },
    status: showMessages,
  };
  for (const [name, update] of Object.entries(updates)) {
    update(model.get(name));
    model.on(`change:${name}`, () => update(model.get(name)));
  }

  // Colab drops what a kernel's threads send. So ask for news while a search runs.
  const polling = setInterval(() => {
    if (model.get("status").progress && !kernel.isAwaited) kernel.send("poll");
  }, POLL);
  return () => clearInterval(polling);
}

export default { render };
