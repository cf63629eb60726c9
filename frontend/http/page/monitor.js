// Asks the server for its state twice a second, and shows nothing that it has not just said.
// None of these requests loads a model or keeps it loaded.

import {$, number, show} from "./dom.js";
import {chosenModel, load, naming, noteCards, noteInfo, onModel, statusOf} from "./models.js";
import {Failure, getJson} from "./server.js";

const PERIOD_MS = 500, PATIENCE_MS = 3000, WINDOW_MS = 60_000;
const SERIES = ["generated", "running", "waiting", "used"];
const SILENT = "The server is not answering. It may be loading a model, suspended or overloaded.";
const OTHER_SERVER = "Another kind of server now runs at this address.";
const ABSENCES = {
  "not loaded": "This model is not loaded. It loads when you first use it.",
  "loading": "The model is loading. You can go on typing.",
  "failed": "Using the model tries to load it again.",
};
const RECOVERING = "The server is restarting a worker. Requests wait, and then go on.";

let samples = [];
let requestedLoad = null;  // the model that the Load button is loading

export async function watch() {
  for (; ; await new Promise(resolve => setTimeout(resolve, PERIOD_MS))) {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    try {
      await look(signal);
    } catch (error) {
      clearFigures();
      show("model", "");
      if (signal.aborted) showState("not answering", SILENT);
      else if (error.state === "not loaded") showState(error.state, "");  // since the list was read
      else showState(error.state ?? "failing", error.message);
    }
  }
}

/** Why no request can be made now, or nothing. */
export function obstacleToAsking() {
  if (!$("lock").hidden) return "Enter the API key first.";
  return chosenModel() ? "" : "The server has not answered yet.";
}

async function look(signal) {
  const {data: cards} = await getJson("models", undefined, signal);
  if (cards?.[0]?.owned_by !== "tercet") throw new Failure(OTHER_SERVER, "unreachable");
  noteCards(cards);
  unlock();
  const model = chosenModel();
  if (statusOf(model) !== "loaded") return showAbsence(model);
  const info = await getJson(`info?${naming(model)}&autoload=false`, undefined, signal);
  const stats = await getJson(`stats?${naming(model)}`, undefined, signal);
  noteInfo(model, info);
  if (model !== chosenModel()) return;
  showFigures(info, stats);
  showState(stats.state, stats.state === "recovering" ? RECOVERING : "");
}

function showAbsence(model) {
  const status = model === requestedLoad ? "loading" : statusOf(model);
  clearFigures();
  showState(status, status === "failed" ? `This model has failed. ${model.card.status.error}` : "");
}

function showState(state, explanation) {
  const refused = state === "key refused", locked = refused || state === "needs a key";
  show("state", $("state").dataset.state = state);
  show("trouble", locked ? "" : explanation);
  show("key-error", refused ? explanation : "");
  $("key").ariaInvalid = refused;
  if (locked && $("lock").hidden) {
    $("lock").hidden = false;
    if (!$("prompt").value || !chosenModel()) $("key").focus();
  }
  if (!ABSENCES[state]) leave($("absence"));
  $("absence").hidden = !ABSENCES[state];
  $("load").ariaDisabled = state === "loading";
  show("absence-words", ABSENCES[state] ?? "");
}

function unlock() {
  leave($("lock"));
  $("lock").hidden = true;
}

/** Before a part of the page is hidden, so that the keyboard does not lose its place. */
function leave(part) {
  if (!part.contains(document.activeElement)) return;
  [$("prompt"), $("subject")].find(field => field.offsetParent)?.focus();
}

async function loadChosen() {
  if ($("load").ariaDisabled === "true") return;
  const model = requestedLoad = chosenModel();
  showAbsence(model);
  await load(model).catch(() => {});  // the model's card says why it failed, and the next look shows that
  if (requestedLoad === model) requestedLoad = null;
}

function showFigures({engine}, stats) {
  const time = performance.now(), total = stats.total, tokens = total.generated_tokens;
  samples = samples.filter(sample => sample.time > time - WINDOW_MS && sample.tokens <= tokens);
  const last = samples.at(-1);
  const generated = last ? 1000 * (tokens - last.tokens) / (time - last.time) : 0;
  samples.push({time, tokens, generated, running: stats.running, waiting: stats.waiting + stats.paused, used: stats.used_blocks});
  for (const names of [["generated"], ["running", "waiting"], ["used"]]) plot(names);
  show("facts", `${engine.device} · ${engine.dtype} · ${number(engine.max_model_len)} tokens of context`);
  show("totals", `${number(total.prompt_tokens)} read and ${number(tokens)} generated in all`);
  show("pool", `of ${number(stats.used_blocks + stats.free_blocks)}`);
  show("hits", `${number(100 * total.cache_hits / (total.cache_queries || 1))}% of prompt tokens found in the cache`);
}

/** Series that share a scale. The x axis is in seconds. */
function plot(names) {
  const peak = Math.max(1, ...samples.flatMap(sample => names.map(name => sample[name])));
  const latest = samples.at(-1), x = sample => (WINDOW_MS + sample.time - latest.time) / 1000;
  for (const name of names) {
    const points = samples.map(sample => `L${x(sample)},${100 - 95 * sample[name] / peak}`);
    $(`${name}-plot`).setAttribute("d", `M${x(samples[0])},100${points.join("")}V100`);
    show(name, number(latest[name]));
  }
}

function clearFigures() {
  samples = [];
  for (const id of ["facts", "totals", "pool", "hits"]) show(id, "");
  for (const name of SERIES) {
    show(name, "–");
    $(`${name}-plot`).removeAttribute("d");
  }
}

$("load").onclick = loadChosen;
onModel(model => {
  clearFigures();
  if (statusOf(model) !== "loaded") showAbsence(model);
});
