// One question and its answer: how they are shown, and why the answer ended.

import {preview} from "./composer.js";
import {count, element, number} from "./dom.js";
import {userMessage} from "./generate.js";
import {tokenSpan} from "./tokens.js";

export class Turn {
  failure = "";  // why the answer failed, if it did
  #content = "";
  #unshown = [];  // tokens that hold only the start of a character
  #hasSpans = false;
  #finishReason = null;
  #usage = null;
  #began = performance.now();
  #first = null;  // the time, and the count of tokens, at the first that arrived

  /** `draft` is `{text, pictures}`, and `actions` maps a button's label to what it does with this turn. */
  constructor(draft, kind, actions) {
    this.draft = draft;
    this.kind = kind;
    const images = draft.pictures.map(preview);
    const buttons = Object.entries(actions).map(([label, act]) => element("button", {type: "button", onclick: () => act(this)}, label));
    this.answer = element("div", {className: "answer", dir: "auto", ariaBusy: true});
    this.note = element("p", {className: "note", role: "status"});
    this.summary = element("small");
    this.node = element("article", {className: "turn"},
      element("div", {className: "question", dir: "auto"}, ...images, draft.text),
      this.answer, this.note, element("footer", {}, this.summary, ...buttons));
    if (kind.continues && draft.text) this.answer.append(element("span", {className: "lead"}, draft.text));
  }

  get hasText() {
    return Boolean(this.#content);
  }

  /** What a later request repeats of this turn. That is nothing if it was stopped or failed before any answer. */
  get messages() {
    const answered = this.kind.remembers && (this.#content || this.#finishReason);
    return answered ? [userMessage(this.draft), {role: "assistant", content: this.#content}] : [];
  }

  add({tokens, content, finishReason, usage}) {
    this.#content += content;
    this.#finishReason = finishReason;
    this.#usage = usage;
    if (!tokens) return this.answer.append(content);
    for (const token of tokens) {
      this.#unshown.push(token);
      if (!token.text) continue;
      this.answer.append(tokenSpan(this.#unshown.splice(0), !this.#hasSpans));
      this.#hasSpans = true;
    }
  }

  showSpeed() {
    const time = performance.now(), tokens = this.#usage?.completion_tokens;
    if (!tokens) return;
    const first = this.#first ??= {time, tokens};
    const parts = [count(tokens, "token"), `first after ${number(first.time - this.#began)} ms`];
    if (tokens > first.tokens) parts.push(`${number(1000 * (tokens - first.tokens) / (time - first.time || 1))} a second`);
    this.summary.textContent = parts.join(" · ");
  }

  /** `error` is what ended the answer early, if anything did. */
  end(error, context, askedTokens) {
    if (error && error.name !== "AbortError") this.failure = this.#inPlainWords(error.message);
    const words = error ? this.failure || "Stopped." : this.#whyItEnded(context, askedTokens);
    const leftOut = this.kind.remembers && !this.messages.length;
    this.answer.ariaBusy = false;
    this.note.className = this.failure ? "note error" : "note";
    this.note.textContent = leftOut ? `${words} Later messages are sent without this one.` : words;
  }

  /** Says that another attempt at this turn came to nothing. */
  keepAfter(attempt) {
    this.note.className = attempt.failure ? "note error" : "note";
    this.note.textContent = `${attempt.failure || "No new answer came."} The earlier answer is kept.`;
  }

  #whyItEnded(context, askedTokens) {
    if (this.kind.listens && this.#finishReason === "length") return "The model ran out of tokens, so some speech may be missing.";
    if (this.kind.listens) return this.#content.trim() ? "" : "The model heard no speech.";
    if (this.#finishReason !== "length") return this.#content.trim() ? "" : "The model ended without writing an answer.";
    const {completion_tokens: written, total_tokens: total} = this.#usage;
    if (written !== askedTokens && total >= context) return `Cut off, because the model’s context of ${count(context, "token")} is full.`;
    return `Cut off after ${count(written, "token")}. Raise Max tokens in the settings for more.`;
  }

  /** The server's advice names fields that this page does not have. */
  #inPlainWords(message) {
    const limit = message.match(/maximum context length is (\d+)/)?.[1];
    if (!limit) return message;
    const ways = ["Shorten the text", ...message.includes("max_tokens") ? ["lower Max tokens"] : [], ...this.kind.remembers ? ["start a new conversation"] : []];
    return `This does not fit in the model’s context of ${count(+limit, "token")}. ${new Intl.ListFormat("en", {type: "disjunction"}).format(ways)}.`;
  }
}
