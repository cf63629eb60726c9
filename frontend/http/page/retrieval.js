// Models that write no text: what each is asked, and its numbers as lines to read.

import {count} from "./dom.js";
import {getJson} from "./server.js";

const SHOWN_VALUES = 6, SHOWN_LABELS = 10, SHOWN_CHARACTERS = 80;

export const linesOf = text => text.split("\n").map(line => line.trim()).filter(Boolean);

/** One text gives its embedding. Several lines are ranked by their likeness to the first. */
export async function* embed(info, draft, signal) {
  if (linesOf(draft.text).length > 1) return yield* rerank(info, draft, signal);
  const {data: [{embedding}]} = await getJson("v1/embeddings", {model: info.model_id, input: draft.text}, signal);
  const values = embedding.slice(0, SHOWN_VALUES).map(value => value.toFixed(4));
  if (embedding.length > SHOWN_VALUES) values.push("…");
  yield [{content: `An embedding of ${count(embedding.length, "number")}: ${values.join(", ")}`}];
}

export async function* rerank(info, {text}, signal) {
  const [query, ...documents] = linesOf(text);
  const {results} = await getJson("rerank", {model: info.model_id, query, documents}, signal);
  yield table(results.map(({relevance_score, index}) => [relevance_score, documents[index]]));
}

export async function* classify(info, {text}, signal) {
  const {data: [{probs}]} = await getJson("classify", {model: info.model_id, input: text}, signal);
  const rows = probs.map((prob, index) => [prob, info.engine.pooling.labels?.[index] ?? `Label ${index}`]);
  yield table(rows.sort(([first], [second]) => second - first).slice(0, SHOWN_LABELS));
}

function table(rows) {
  const shorten = characters => characters.slice(0, SHOWN_CHARACTERS).join("") + (characters.length > SHOWN_CHARACTERS ? "…" : "");
  return [{content: rows.map(([score, name]) => `${score.toFixed(3)}  ${shorten([...name])}`).join("\n")}];
}
