// The requests that ask a model for text, and the reading of their streams.

import {KINDS} from "./kinds.js";
import {naming} from "./models.js";
import {Failure, getEvents, getJson} from "./server.js";

const ALTERNATIVES = 5;
export const PLAIN_TOKENS = 256;  // the completions route's own default, 16, is too few to read

export function userMessage({text, pictures}) {
  const parts = pictures.map(({url}) => ({type: "image_url", image_url: {url}}));
  return {role: "user", content: parts.length ? [...parts, {type: "text", text}] : text};
}

/** Yields lists of the answer's pieces, as `generate` does, for any kind of model that writes. */
export function answer(model, kind, draft, messages, settings, signal) {
  if (kind.listens) return transcribe(model, draft, settings, signal);
  return generate(model, kind, messages, settings, signal);
}

/** As `generate`, for a draft whose one attachment is a recording. */
async function* transcribe(model, {text, pictures: [{file}]}, settings, signal) {
  const form = new FormData();
  for (const [name, value] of Object.entries({model: model.name, prompt: text, stream: true, ...settings, file})) {
    if (value !== undefined) form.append(name, value);
  }
  for await (const events of getEvents("v1/audio/transcriptions", form, signal)) {
    yield events.map(({delta = "", finish_reason}) => ({content: delta, finishReason: finish_reason}));
  }
}

/** Yields lists of `{tokens, content, reasoning, finishReason, usage}` as they arrive. A setting that is undefined keeps its default. */
async function* generate(model, kind, messages, settings, signal) {
  const {info} = model;
  // Naming the model makes a server that was swapped a moment ago refuse, and not answer in its place.
  const body = {model: model.name, ...settings, stream: true, stream_options: {continuous_usage_stats: true}};
  const alternatives = Math.min(ALTERNATIVES, info.engine.max_logprobs), plain = kind === KINDS.plain;
  Object.assign(body, plain ? {prompt: messages.at(-1).content, logprobs: alternatives} : {messages, logprobs: true, top_logprobs: alternatives});
  if (new Blob([JSON.stringify(body)]).size > info.max_body_bytes) {
    throw new Failure("This is more than the server takes in one request. Use smaller pictures, or start a new conversation.");
  }
  if (plain && !info.engine.defaults.max_tokens && !body.max_tokens) {
    const {count} = await getJson(`tokenize?${naming(model)}`, {prompt: body.prompt}, signal);
    body.max_tokens = Math.max(1, Math.min(PLAIN_TOKENS, info.engine.max_model_len - count));
  }
  const read = plain ? completionReader() : chatReader();
  for await (const events of getEvents(plain ? "v1/completions" : "v1/chat/completions", body, signal)) {
    yield events.map(({choices: [choice], usage}) => ({...read(choice), finishReason: choice.finish_reason, usage}));
  }
}

function chatReader() {
  const decoder = new TextDecoder("utf-8", {ignoreBOM: true});
  return ({delta, logprobs}) => ({
    content: delta.content ?? "",
    reasoning: delta.reasoning ?? "",
    tokens: (logprobs?.content ?? []).map(({token, logprob, bytes, top_logprobs}) => ({
      text: decoder.decode(new Uint8Array(bytes), {stream: true}),
      name: token,
      logprob,
      others: (top_logprobs ?? []).map(other => [other.token, other.logprob]),
    })),
  });
}

function completionReader() {
  let written = 0;  // offsets count code points from the start of the whole text
  return ({text, logprobs}) => {
    const characters = [...text], starts = logprobs.text_offset.map((offset, at) => at ? offset - written : 0);
    written += characters.length;
    return {
      content: text,
      tokens: logprobs.tokens.map((name, at) => ({
        text: characters.slice(starts[at], starts[at + 1]).join(""),
        name,
        logprob: logprobs.token_logprobs[at],
        others: Object.entries(logprobs.top_logprobs[at]),
      })),
    };
  };
}
