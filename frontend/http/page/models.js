// The server's models, and the choice among them. Neither looking at a model nor choosing it loads it.

import {$, element, show} from "./dom.js";
import {KINDS, kindOf} from "./kinds.js";
import {getJson} from "./server.js";
import {keep} from "./storage.js";

const GROUPS = new Map([
  [KINDS.chat, "Text"], [KINDS.listener, "Speech"], [KINDS.embedder, "Embedders"],
  [KINDS.reranker, "Rerankers"], [KINDS.classifier, "Classifiers"],
]);

// Each is `{name, card, info}`: its card in /models, and its /info if it has been seen loaded.
let models = new Map();
let chosenName = null;
let listed = "";  // the names and the groups in the menu
let announced = "";  // the chosen model, as listeners last heard of it
const listeners = [];

/** Undefined until the server has answered. */
export const chosenModel = () => models.get(chosenName);

export const isOffered = name => models.has(name);

/** `listener` is called with the chosen model when the choice changes, or what is known of it. */
export function onModel(listener) {
  listeners.push(listener);
}

export function statusOf({card: {status}}) {
  if (status.failed) return "failed";
  return status.value === "unloaded" ? "not loaded" : status.value;
}

export function noteCards(cards) {
  models = new Map(cards.filter(card => !card.alias_of).map(card => [card.id, withCard(card)]));
  if (!chosenModel()) chosenName = firstChoice().name;
  showMenu();
  announce();
}

export function noteInfo(model, info) {
  model.info = info;
  announce();
}

/** Resolves once the model is loaded, and its `info` is known. */
export async function load(model, signal) {
  noteInfo(model, await getJson(`info?${naming(model)}`, undefined, signal));
}

export const naming = model => new URLSearchParams({model: model.name});

function withCard(card) {
  const known = models.get(card.id);
  if (known?.card.root !== card.root) return {name: card.id, card, info: null};
  return Object.assign(known, {card});
}

function firstChoice() {
  const all = [...models.values()];
  const sound = all.filter(model => statusOf(model) !== "failed");
  const writers = sound.filter(model => model.card.tasks.includes("generate"));
  return writers.find(model => statusOf(model) === "loaded") ?? writers[0] ?? sound[0] ?? all[0];
}

function announce() {
  const model = chosenModel();
  const known = JSON.stringify([model.name, model.card.root, model.card.tasks, model.info]);
  if (known === announced) return;
  announced = known;
  for (const listener of listeners) listener(model);
}

/** The options stay the same elements while only a status changes, or a menu that is open would close. */
function showMenu() {
  const groupOf = ({card}) => GROUPS.get(kindOf({card}, "chat"));
  const all = [...models.values()], menu = $("models");
  const layout = JSON.stringify(all.map(model => [model.name, groupOf(model)]));
  if (layout !== listed) {
    listed = layout;
    const groups = [...GROUPS.values()].map(label => {
      const members = all.filter(model => groupOf(model) === label);
      return element("optgroup", {label}, ...members.map(model => element("option", {value: model.name})));
    });
    menu.replaceChildren(...groups.filter(group => group.hasChildNodes()));
    menu.value = chosenName;
  }
  for (const option of menu.options) {
    const words = `${option.value} · ${statusOf(models.get(option.value))}`;
    if (option.textContent !== words) option.textContent = words;
  }
  menu.hidden = all.length < 2;
  $("model").title = chosenName;
  show("model", menu.hidden ? chosenName : "");
}

$("models").onchange = () => {
  chosenName = $("models").value;
  announce();
};
keep("model", () => chosenName, name => { chosenName = name; });
