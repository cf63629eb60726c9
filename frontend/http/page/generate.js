// What each kind of model does with a prompt, and the request that asks it to.

import {classify, embed, rerank} from "./retrieval.js";
import {Failure, getEvents, getJson} from "./server.js";

const ALTERNATIVES = 5;
export const PLAIN_TOKENS = 256;  // the completions route's own default, 16, is too few to read

// `remembers`: earlier turns are sent along. `continues`: the answer goes on from the typed text.
// `measure`: the model writes no text, and this asks it for its numbers.
const KINDS = {
  chat: {
    remembers: true, headline: "Start a conversation", label: "Message",
    about: "The model is sent the whole conversation each time.",
  },
  plain: {
    continues: true, headline: "Begin a text", label: "Text for the model to continue",
    about: "The model continues what you type, as it stands. It does not see earlier texts.",
  },
  transform: {
    headline: "Give the model a text", label: "Text, with its instruction",
    about: "This model turns one text into another, and does not see earlier ones. Say what to do in the text itself, as in “Translate to German: Good morning”.",
  },
  reader: {
    continues: true, headline: "Give the model a picture", label: "Optional: how the reading starts. This is not an instruction.",
    about: "This model reads one picture and takes no instructions. Leave the text empty: anything that you type counts as the start of its reading, and the model goes on from there.",
  },
  listener: {
    listens: true, headline: "Give the model a recording", label: "Optional: names and terms that the recording uses",
    about: "This model writes down what is said in one recording, in the language that it hears. The text arrives 30 seconds of sound at a time.",
  },
  embedder: {
    measure: embed, headline: "Embed a text", label: "A text, or several lines to compare",
    about: "This model writes no text. It turns a text into a list of numbers, which is close to those of similar texts. Type several lines to see how similar each is to the first.",
  },
  reranker: {
    measure: rerank, needsLines: true, headline: "Rank passages", label: "A question, and then one passage on each line",
    about: "This model writes no text. It scores how well each passage answers a question. Type the question on the first line, and the passages below it.",
  },
  classifier: {
    measure: classify, headline: "Classify a text", label: "Text to classify",
    about: "This model writes no text. It scores each of its labels for the text that you give it.",
  },
};
const TASK_READER = {
  ...KINDS.reader, label: "The model’s task tokens. This is not an instruction.",
  about: "This model reads one picture and takes no instructions. If it was trained with task tokens, such as Donut’s <s_cord-v2>, type them as the text. Leave it empty for the model’s standard start.",
};

export function kindOf({chat, engine, takes_task_prompt}, mode) {
  if (engine.pooling?.task === "embed") return KINDS.embedder;
  if (engine.pooling) return engine.pooling.size === 1 ? KINDS.reranker : KINDS.classifier;
  if (engine.speech) return KINDS.listener;
  if (engine.encoder === "image") return engine.prompts_need_start && !takes_task_prompt ? KINDS.reader : TASK_READER;
  if (engine.encoder) return chat ? KINDS.chat : KINDS.transform;
  return chat && mode === "chat" ? KINDS.chat : KINDS.plain;
}

export function maxPictures({engine}, kind) {
  return kind === KINDS.plain || kind.measure ? 0 : engine.encoder === "image" ? 1 : engine.max_images;
}

export function userMessage({text, pictures}) {
  const parts = pictures.map(({url}) => ({type: "image_url", image_url: {url}}));
  return {role: "user", content: parts.length ? [...parts, {type: "text", text}] : text};
}

/** Yields lists of the answer's pieces, as `generate` does, for any kind of model. */
export function answer(info, kind, draft, messages, settings, signal) {
  if (kind.measure) return kind.measure(info, draft, signal);
  if (kind.listens) return transcribe(info, draft, settings, signal);
  return generate(info, kind, messages, settings, signal);
}

/** As `generate`, for a draft whose one attachment is a recording. */
async function* transcribe(info, {text, pictures: [{file}]}, settings, signal) {
  const form = new FormData();
  for (const [name, value] of Object.entries({model: info.model_id, prompt: text, stream: true, ...settings, file})) {
    if (value !== undefined) form.append(name, value);
  }
  for await (const events of getEvents("v1/audio/transcriptions", form, signal)) {
    yield events.map(({delta = "", finish_reason}) => ({content: delta, finishReason: finish_reason}));
  }
}

/** Yields lists of `{tokens, content, finishReason, usage}` as they arrive. A setting that is undefined keeps its default. */
async function* generate(info, kind, messages, settings, signal) {
  // Naming the model makes a server that was swapped a moment ago refuse, and not answer in its place.
  const body = {model: info.model_id, ...settings, stream: true, stream_options: {continuous_usage_stats: true}};
  const alternatives = Math.min(ALTERNATIVES, info.engine.max_logprobs), plain = kind === KINDS.plain;
  Object.assign(body, plain ? {prompt: messages.at(-1).content, logprobs: alternatives} : {messages, logprobs: true, top_logprobs: alternatives});
  if (new Blob([JSON.stringify(body)]).size > info.max_body_bytes) {
    throw new Failure("This is more than the server takes in one request. Use smaller pictures, or start a new conversation.");
  }
  if (plain && !info.engine.defaults.max_tokens && !body.max_tokens) {
    const {count} = await getJson("tokenize", {prompt: body.prompt}, signal);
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
