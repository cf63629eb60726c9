// The kinds of model, and what the page says and offers for each.

// `remembers`: earlier turns are sent along, and answers are Markdown. `continues`: the answer goes on from the typed
// text. `listens`: it takes a recording. `measures`: it writes no text, and has a form in place of a conversation.
export const KINDS = {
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
    about: "This model turns one text into another, and does not see earlier ones. "
      + "Say what to do in the text itself, as in “Translate to German: Good morning”.",
  },
  reader: {
    continues: true, headline: "Give the model a picture",
    label: "Optional: how the reading starts. This is not an instruction.",
    about: "This model reads one picture and takes no instructions. Leave the text empty: anything that you type "
      + "counts as the start of its reading, and the model goes on from there.",
  },
  taskReader: {
    continues: true, headline: "Give the model a picture",
    label: "The model’s task tokens. This is not an instruction.",
    about: "This model reads one picture and takes no instructions. If it was trained with task tokens, such as "
      + "Donut’s <s_cord-v2>, type them as the text. Leave it empty for the model’s standard start.",
  },
  listener: {
    listens: true, headline: "Give the model a recording", label: "Optional: names and terms that the recording uses",
    about: "This model writes down what is said in one recording, in the language that it hears. "
      + "The text arrives 30 seconds of sound at a time.",
  },
  embedder: {
    measures: true, headline: "Compare texts", label: "Text", action: "Compare",
    listLabel: "Texts to compare it with, one on each line",
    about: "This model turns a text into an embedding: a list of numbers that is close to those of similar texts.",
    example: ["A man is playing the guitar.", "The markets fell on Monday.", "Someone plays an instrument.",
      "A man is cooking dinner."],
  },
  reranker: {
    measures: true, headline: "Rank passages", label: "Question", action: "Rank",
    listLabel: "Passages, one on each line",
    about: "This model reads a question together with each passage, and scores how well the passage answers it.",
    example: ["Why is the sea salty?", "The Pacific is the largest ocean.", "Cats sleep for most of the day.",
      "The sea is salty because rivers carry dissolved minerals into it."],
  },
  classifier: {
    measures: true, headline: "Classify a text", label: "Text", action: "Classify",
    about: "This model scores each of its labels for the text that you give it.",
    example: ["The parcel came early, and everything in it works."],
  },
};

/** A model's `card` is known from the start, and its `info` only once it has been loaded. */
export function kindOf({card: {tasks}, info}, mode) {
  if (tasks.includes("embed")) return KINDS.embedder;
  if (tasks.includes("score")) return KINDS.reranker;
  if (tasks.includes("classify")) return KINDS.classifier;
  if (tasks.includes("transcribe")) return KINDS.listener;
  const {chat, engine, takes_task_prompt} = info ?? {chat: true, engine: {}};
  if (engine.encoder === "image") {
    return engine.prompts_need_start && !takes_task_prompt ? KINDS.reader : KINDS.taskReader;
  }
  if (engine.encoder) return chat ? KINDS.chat : KINDS.transform;
  return chat && mode === "chat" ? KINDS.chat : KINDS.plain;
}

export const nameOfKind = kind => Object.keys(KINDS).find(name => KINDS[name] === kind);

/** Before a model is loaded its limit is not known, so sending checks it again. */
export function maxPictures({card, info}, kind) {
  if (kind === KINDS.plain || kind.measures) return 0;
  if (kind.listens) return 1;
  if (!info) return card.takes_images ? Infinity : 0;
  return info.engine.encoder === "image" ? 1 : info.engine.max_images;
}
