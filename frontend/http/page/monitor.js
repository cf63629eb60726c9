// Asks the server for its state twice a second, and shows nothing that it has not just said.

import {$, number, show} from "./dom.js";
import {Failure, getJson} from "./server.js";

const PERIOD_MS = 500, PATIENCE_MS = 3000, WINDOW_MS = 60_000;
const SERIES = ["generated", "running", "waiting", "used"];
const SILENT = "The server is not answering. It may be loading a model, suspended or overloaded.";
const RECOVERING = "The server is restarting a worker. Requests wait, and then go on.";

let samples = [];

/** Calls `onInfo` with the server's description of its model, at first and whenever that changes. */
export async function watch(onInfo) {
  for (let known = ""; ; await new Promise(resolve => setTimeout(resolve, PERIOD_MS))) {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    try {
      const info = await getJson("info", undefined, signal);
      if (info.router !== "tercet") throw new Failure("Another kind of server now runs at this address.", "unreachable");
      const stats = await getJson("stats", undefined, signal);
      if (known !== JSON.stringify(info)) {
        known = JSON.stringify(info);
        samples = [];
        onInfo(info);
      }
      showFigures(info, stats);
      showState(stats.state, stats.state === "recovering" ? RECOVERING : "");
    } catch (error) {
      clearFigures();
      if (signal.aborted) showState("not answering", SILENT);
      else showState(error.state ?? "failing", error.message);
    }
  }
}

function showState(state, explanation) {
  const refused = state === "key refused", locked = refused || state === "needs a key";
  show("state", $("state").dataset.state = state);
  show("trouble", locked ? "" : explanation);
  show("key-error", refused ? explanation : "");
  $("key").ariaInvalid = refused;
  if (locked && $("lock").hidden) {
    $("lock").hidden = false;
    if (!$("prompt").value) $("key").focus();
  } else if (state === "ready") {
    if ($("lock").contains(document.activeElement)) $("prompt").focus();
    $("lock").hidden = true;
  }
}

function showFigures({model_id, engine}, stats) {
  const time = performance.now(), total = stats.total, tokens = total.generated_tokens;
  samples = samples.filter(sample => sample.time > time - WINDOW_MS && sample.tokens <= tokens);
  const last = samples.at(-1);
  const generated = last ? 1000 * (tokens - last.tokens) / (time - last.time) : 0;
  samples.push({time, tokens, generated, running: stats.running, waiting: stats.waiting + stats.paused, used: stats.used_blocks});
  for (const names of [["generated"], ["running", "waiting"], ["used"]]) plot(names);
  show("model", $("model").title = model_id);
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
  for (const id of ["model", "facts", "totals", "pool", "hits"]) show(id, "");
  for (const name of SERIES) {
    show(name, "–");
    $(`${name}-plot`).removeAttribute("d");
  }
}
