// The screen of a model that writes no text: a form, and the scores that the model gives to what is in it.

import {copyButton} from "./copy.js";
import {$, TOUCH, count, element, number, show} from "./dom.js";
import {KINDS} from "./kinds.js";
import {chosenModel, load} from "./models.js";
import {obstacleToAsking} from "./monitor.js";
import {getJson} from "./server.js";
import {keep, save} from "./storage.js";

const SHOWN_VALUES = 6, SHOWN_LABELS = 10;

// By the model's name: `{subject, list, result, error}`. A result is `{title, rows, remark, embedding}`, of which any
// may be missing, and a row is `{text, score, line}`.
let forms = new Map();
const running = new Map();  // by form: the AbortController of its request
let form = null, kind = null;  // those in view

export function showForm(model, itsKind) {
  if (!forms.has(model.name)) forms.set(model.name, {subject: "", list: ""});
  if (form === forms.get(model.name) && kind === itsKind) return;
  form = forms.get(model.name);
  kind = itsKind;
  show("measure-headline", kind.headline);
  show("measure-about", kind.about);
  show("subject-label", kind.label);
  show("list-label", kind.listLabel ?? "");
  $("list-field").hidden = !kind.listLabel;
  $("subject").rows = kind.listLabel ? 2 : 5;
  fill(form);
  showOutcome();
}

export function clearForm() {
  running.get(form)?.abort();
  fill({subject: "", list: ""});
  form.result = form.error = undefined;
  showOutcome();
  if (!TOUCH.matches) $("subject").focus();
}

function fill({subject, list}) {
  $("subject").value = form.subject = subject;
  $("list").value = form.list = list;
}

async function run() {
  if (running.has(form)) return;
  const asking = form, lines = linesOf(form.list);
  asking.error = obstacleToAsking() || obstacleInForm(lines);
  if (asking.error) return showOutcome();
  const measure = MEASURES.get(kind), controller = new AbortController();
  running.set(asking, controller);
  showOutcome();
  try {
    asking.result = await measure(chosenModel(), asking.subject.trim(), lines, controller.signal);
  } catch (error) {
    if (error.name !== "AbortError") Object.assign(asking, {error: inPlainWords(error.message), result: undefined});
  }
  running.delete(asking);
  save();
  if (asking !== form) return;
  showOutcome();
  $("result").scrollIntoView({block: "nearest"});
}

function obstacleInForm(lines) {
  if (!form.subject.trim()) return `Type a ${kind.label.toLowerCase()} first.`;
  if (kind === KINDS.reranker && !lines.length) return "Add a passage to rank.";
  return "";
}

/** The server's advice names fields that this page does not have. */
function inPlainWords(message) {
  return message.replace(/[^.]*\btruncate[^.]*\.?/g, " Shorten it.").trim();
}

function linesOf(list) {
  return list.split("\n").map((text, at) => ({text: text.trim(), line: at + 1})).filter(({text}) => text);
}

async function compare(model, text, lines, signal) {
  const {data: [{embedding}]} = await getJson("v1/embeddings", {model: model.name, input: text}, signal);
  if (!lines.length) return {embedding, remark: "Add texts to compare it with, to see how similar each is."};
  const rows = await ranked(model, text, lines, signal);
  const remark = "Scores are cosines, unless the model names another measure. A cosine of 1 means the same.";
  return {title: `Most similar to “${text}”`, rows, remark, embedding};
}

async function rank(model, question, lines, signal) {
  const rows = await ranked(model, question, lines, signal);
  return {title: `Best answers to “${question}”`, rows, remark: "A higher score means a better answer."};
}

async function ranked(model, query, lines, signal) {
  // By default the route would score the start of a long text as if it were all of it.
  const body = {model: model.name, query, documents: lines.map(({text}) => text), truncate: false};
  const {results} = await getJson("rerank", body, signal);
  return results.map(({index, relevance_score}) => ({...lines[index], score: relevance_score}));
}

async function classify(model, text, _, signal) {
  if (!model.info) await load(model, signal);  // for the labels
  const {data: [{probs}]} = await getJson("classify", {model: model.name, input: text}, signal);
  const labels = model.info.engine.pooling.labels ?? [];
  const rows = probs.map((score, at) => ({text: labels[at] ?? `Label ${at}`, score}));
  rows.sort((first, second) => second.score - first.score);
  const remark = rows.length > SHOWN_LABELS ? `These are the best ${SHOWN_LABELS} of ${count(rows.length, "label")}.` : "";
  return {title: `Labels for “${text}”`, rows: rows.slice(0, SHOWN_LABELS), remark};
}

const MEASURES = new Map([[KINDS.embedder, compare], [KINDS.reranker, rank], [KINDS.classifier, classify]]);

function showOutcome() {
  const {title = "", rows = [], remark = "", embedding} = form.result ?? {};
  show("run", running.has(form) ? "Stop" : kind.action);
  show("measure-error", form.error ?? "");
  $("result").hidden = !form.result;
  $("result").ariaBusy = running.has(form);
  show("result-title", title);
  show("remark", remark);
  const share = barScale(rows.map(({score}) => score));
  $("scores").replaceChildren(...rows.map(row => scoreRow(row, share(row.score))));
  $("embedding").replaceChildren(...embedding ? embeddingParts(embedding) : []);
}

/** Cosines and probabilities fill a bar at 1. Other scores, such as logits, have no such end: the best fills it. */
function barScale(scores) {
  const lowest = Math.min(...scores), highest = Math.max(...scores);
  if (lowest >= -1 && highest <= 1) return score => Math.max(0, score);
  if (lowest === highest) return score => Number(score > 0);
  return score => (score - lowest) / (highest - lowest);
}

function scoreRow({text, score, line}, share) {
  const bar = element("div", {className: "bar"});
  bar.style.setProperty("--share", share);
  return element("li", {},
    element("span", {className: "scored", dir: "auto"}, text),
    element("small", {}, line ? `line ${line}` : ""),
    element("b", {className: "score"}, score.toFixed(3)),
    bar);
}

function embeddingParts(embedding) {
  const values = embedding.slice(0, SHOWN_VALUES).map(value => value.toFixed(4));
  if (embedding.length > SHOWN_VALUES) values.push("…");
  const caption = element("span", {}, `The text’s embedding, of ${number(embedding.length)} numbers`);
  return [
    element("figcaption", {}, caption, copyButton("the embedding", () => JSON.stringify(embedding))),
    element("pre", {}, element("code", {}, values.join(", "))),
  ];
}

$("subject").oninput = $("list").oninput = ({target}) => {
  form[target.id] = target.value;
  form.error = "";
  show("measure-error", "");
};
$("subject").onkeydown = $("list").onkeydown = event => {
  if (event.key !== "Enter" || event.isComposing || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  run();
};
$("run").onclick = () => {
  if (running.has(form)) running.get(form).abort();
  else run();
};
$("example").onclick = () => {
  const [subject, ...lines] = kind.example;
  fill({subject, list: lines.join("\n")});
  run();
};
keep("forms", () => [...forms], stored => { forms = new Map(stored); });
