// Calls to the server. Each way that one can fail becomes a `Failure` in plain words.

const UNREACHABLE = "The server cannot be reached. It may have stopped, or the network may be down.";
const BROKEN = "The connection broke before the answer ended.";
const FOREIGN = "Something other than Tercet answered at this address.";
const TOO_LARGE = "The request is too large for the server, or for a proxy in front of it. Use a smaller file or less text.";

let key = "";

export class Failure extends Error {
  /** `state` is what the failure says about the server, in a word or two. */
  constructor(message, state = "failing") {
    super(message);
    this.state = state;
  }
}

export function useKey(typed) {
  key = typed.trim();
}

export async function getJson(path, body, signal) {
  const reply = await call(path, body, signal, "application/json");
  return reply.json().catch(() => { throw lost(signal, UNREACHABLE); });
}

/** The events of a streamed reply, in batches as they arrive. It must end with `[DONE]`. */
export async function* getEvents(path, body, signal) {
  const reply = await call(path, body, signal, "text/event-stream");
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const {value, done} = await reader.read().catch(() => ({done: true}));
    if (done) throw lost(signal, BROKEN);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    const events = lines.filter(line => line.startsWith("data: {")).map(line => JSON.parse(line.slice("data: ".length)));
    yield events.filter(event => !event.error);
    const failed = events.find(event => event.error);
    if (failed) throw new Failure(failed.error.message);
    if (lines.includes("data: [DONE]")) return;
  }
}

async function call(path, body, signal, expectedType) {
  const sentKey = key, isForm = body instanceof FormData, headers = isForm ? {} : {"Content-Type": "application/json"};
  if (/[\0-\x1f\x7f]/.test(sentKey)) throw keyFailure(sentKey);  // no header can hold these
  // A header is bytes, and the server compares a key's UTF-8.
  if (sentKey) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(sentKey))}`;
  const options = {method: body ? "POST" : "GET", body: isForm ? body : JSON.stringify(body), headers, signal, cache: "no-store"};
  const reply = await fetch(path, options).catch(() => { throw lost(signal, UNREACHABLE); });
  if (reply.status === 401) throw keyFailure(sentKey);
  if (!reply.ok) throw await refusal(reply);
  if (!reply.headers.get("Content-Type")?.startsWith(expectedType)) throw new Failure(FOREIGN, "unreachable");
  return reply;
}

function lost(signal, message) {
  return signal.aborted ? signal.reason : new Failure(message, "unreachable");
}

function keyFailure(sentKey) {
  if (!sentKey) return new Failure("This server needs an API key.", "needs a key");
  const hint = /[^!-~]/.test(sentKey) ? " It has an unusual character, such as a curly quote or a space." : "";
  return new Failure(`This key was refused.${hint}`, "key refused");
}

async function refusal(reply) {
  const error = (await reply.json().catch(() => null))?.error, message = error?.message ?? error;
  if (reply.status === 413) return new Failure(TOO_LARGE);
  if (reply.status === 429) return new Failure("The server is busy. Try again in a moment.", "busy");
  if (reply.status === 409 && typeof message === "string") return new Failure(message, "not loaded");
  if (typeof message === "string") return new Failure(message);
  return new Failure(`A proxy or another program answered in place of the server, with status ${reply.status}.`, "unreachable");
}
