// What stands above the panels: what a trace is, the choice of a scene, and the prompt.

import { offMeans } from "./card.js";
import { bare, button, make, menu, quoted, visible } from "./text.js";

export function introduction() {
  return make(
    "div.introduction",
    {},
    make("h2", {}, "What does the model read to predict the next token?"),
    make(
      "p",
      {},
      "Each arrow is an ",
      make("b", {}, "attention edge"),
      ": one token reading another through one attention head. A ",
      make("b", {}, "trace"),
      " is a small set of them that is enough for a prediction, so that the model predicts " +
        "nearly the same with all others switched off. Read it from the bottom layer upwards, " +
        "and click an arrow or a square to learn what it does.",
    ),
  );
}

const variedText = (scene) => scene.varied.map(quoted).join(" and ");

function choices(label, texts, chosen, choose) {
  const buttons = texts.map((text, at) =>
    button(text, () => choose(at), {
      "aria-pressed": `${at === chosen}`,
      "data-key": `${label}-${at}`,
    })
  );
  return make("div.choices", { role: "group", "aria-label": label }, label, buttons);
}

export function answerTokens(tokens, chosen, choose) {
  return choices("A token of the answer", tokens.map(bare), chosen, choose);
}

function menuText(scene) {
  const own = scene.words.filter((word) => !word.template).map((word) => word.text);
  const twin = scene.twin === null ? "" : ` / ${scene.twin}`;
  return visible(own.join("") + twin).slice(0, 110);
}

// `choice` has the numbers of the prompt, of what is varied, of the answer's token and of the model.
export function chooser(page, choice, choose) {
  const entry = page.entries[choice.prompt];
  const tokens = entry.scenes[choice.vary];
  const others = tokens[choice.token].panels.slice(1);
  const prompts = page.entries.map(({ scenes }) => menuText(scenes[0][0]));
  const variants = entry.scenes.map(([scene]) => variedText(scene) || "the whole prompt");
  const models = others.map((panel) => panel.model);
  const answer = tokens.map((scene) => scene.panels[0].prediction);
  return make(
    "div.chooser",
    {},
    prompts.length > 1 && menu("Prompt", prompts, choice.prompt, (prompt) => choose({ prompt })),
    variants.length > 1 &&
      choices("Varied", variants, choice.vary, (vary) => choose({ ...choice, vary, token: 0 })),
    entry.opens_on && models.length > 1 &&
      menu("Model", models, choice.model - 1, (at) => choose({ ...choice, model: at + 1 })),
    answer.length > 1 &&
      answerTokens(answer, choice.token, (token) => choose({ ...choice, token })),
    entry.note && make("p.remark", {}, entry.note),
  );
}

function foldedTemplate(word) {
  const unfold = (event) => {
    event.target.textContent = event.target.textContent === "⋯" ? visible(word.text) : "⋯";
  };
  return button("⋯", unfold, { class: "sc-template", title: "The chat’s template" });
}

// The prompt as it was typed. With `vary`, each word is a button.
export function promptLine(scene, vary) {
  const words = scene.words.map((word, index) => {
    if (word.template) return foldedTemplate(word);
    const isLast = index === scene.words.length - 1;
    const text = visible(word.text).replace(/ +$/, (end) => isLast ? "␣".repeat(end.length) : end);
    const attributes = {
      "data-at": word.at.join(" "),
      class: word.varied ? "sc-typed sc-varied" : "sc-typed",
    };
    if (!vary || scene.twin !== null) return make("span", attributes, text);
    const state = { "aria-pressed": `${word.varied}`, "data-key": `word-${index}` };
    return button(text, (event) => vary(word, event.shiftKey), { ...attributes, ...state });
  });

  // A tokenizer may change a text, such as by dropping its capitals.
  const isAsTyped = !scene.text || scene.words.map((word) => word.text).join("") === scene.text;
  let question = "The trace shows what depends on the whole prompt, all of which is varied.";
  if (scene.twin !== null) question = `The corrupt prompt is “${visible(scene.twin)}”.`;
  else if (scene.varied.length) {
    question = `The trace shows only what depends on ${variedText(scene)}, which is varied.`;
  }
  const invitation = vary && scene.twin === null &&
    "Click a word to vary it, or again to let it go. Shift adds a word. ";
  return [
    !isAsTyped && make("p.prompt", {}, visible(scene.text)),
    make("p.prompt", { dir: "auto" }, words),
    make("p.note.question", {}, invitation, `${question} ${offMeans(scene)}`),
  ];
}
