// One question and its answer: how they are shown, and why the answer ended.

import {Answer} from "./answer.js";
import {preview} from "./composer.js";
import {copyButton} from "./copy.js";
import {count, element, number} from "./dom.js";
import {userMessage} from "./generate.js";
import {KINDS, nameOfKind} from "./kinds.js";

const LEFT_OUT = "Later messages are sent without this one.";

export class Turn {
  failure = "";  // why the answer failed, if it did
  #isOver = false;
  #finishReason = null;
  #usage = null;
  #began = performance.now();
  #first = null;  // the time, and the count of tokens, at the first that arrived

  /** `draft` is `{text, pictures}`. */
  constructor(draft, kind) {
    this.draft = draft;
    this.kind = kind;
    this.answer = new Answer(kind.continues ? draft.text : "", Boolean(kind.remembers));
    this.answer.node.ariaBusy = true;
    this.answer.draw();
    this.note = element("p", {className: "note", role: "status"});
    this.summary = element("small");
    this.copyButton = copyButton("the answer", () => this.answer.text);
    this.againButton = element("button", {type: "button", className: "again"}, "Try again");
    this.editButton = element("button", {type: "button", className: "edit"}, "Edit");
    this.node = element("article", {className: "turn"},
      element("div", {className: "question", dir: "auto"}, ...draft.pictures.map(preview), draft.text),
      this.answer.node,
      this.note,
      element("footer", {}, this.summary, this.copyButton, this.againButton, this.editButton));
  }

  static restore({draft, kind, answer, finishReason, failure, note, summary}) {
    const turn = new Turn(draft, KINDS[kind]);
    turn.add({...answer, finishReason});
    turn.failure = failure;
    turn.summary.textContent = summary;
    turn.#close(note);
    return turn;
  }

  /** What `restore` takes. `detail` says whether there is room for the tokens and for the pictures. */
  snapshot(detail) {
    const {content, reasoning, tokens} = this.answer;
    const kept = ({name, url}) => url && detail.pictures ? {name, url} : {name, isLost: true};
    return {
      draft: {text: this.draft.text, pictures: this.draft.pictures.map(kept)},
      kind: nameOfKind(this.kind),
      answer: {content, reasoning, tokens: detail.tokens ? tokens : []},
      finishReason: this.#finishReason,
      failure: this.failure,
      note: this.#isOver ? this.note.textContent : "Stopped by a reload.",
      summary: this.summary.textContent,
    };
  }

  get hasText() {
    return Boolean(this.answer.content);
  }

  /** What a later request repeats of this turn: nothing if it ended before any answer, or has lost a picture. */
  get messages() {
    const isAnswered = this.hasText || this.#finishReason;
    if (!this.kind.remembers || !isAnswered || this.draft.pictures.some(({isLost}) => isLost)) return [];
    return [userMessage(this.draft), {role: "assistant", content: this.answer.content}];
  }

  add(piece) {
    this.answer.add(piece);
    this.#finishReason = piece.finishReason;
    this.#usage = piece.usage;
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
    this.#close(error ? this.failure || "Stopped." : this.#whyItEnded(context, askedTokens));
  }

  #close(words) {
    const mustSayLeftOut = this.kind.remembers && !this.messages.length && !words.endsWith(LEFT_OUT);
    this.#isOver = true;
    this.answer.draw();
    this.answer.node.ariaBusy = false;
    this.copyButton.hidden = !this.hasText;
    this.note.className = this.failure ? "note error" : "note";
    this.note.textContent = mustSayLeftOut ? `${words} ${LEFT_OUT}`.trim() : words;
  }

  /** Says that another attempt at this turn came to nothing. */
  keepAfter(attempt) {
    this.answer.draw();  // the colours may have been switched meanwhile
    this.note.className = attempt.failure ? "note error" : "note";
    this.note.textContent = `${attempt.failure || "No new answer came."} The earlier answer is kept.`;
  }

  #whyItEnded(context, askedTokens) {
    if (this.kind.listens && this.#finishReason === "length") return "The model ran out of tokens, so some speech may be missing.";
    if (this.kind.listens) return this.answer.content.trim() ? "" : "The model heard no speech.";
    if (this.#finishReason !== "length") return this.answer.content.trim() ? "" : "The model ended without writing an answer.";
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
