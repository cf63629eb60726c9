// An answer as it is shown: as text or Markdown, or else token by token in the tokens' colours.

import {$, element} from "./dom.js";
import {showMarkdown} from "./markdown.js";
import {tokenSpan} from "./tokens.js";

const REST_PER_DRAWING = 4;  // so drawing takes at most a fifth of the time, however long the answer grows
const answers = new WeakMap();  // by node

export class Answer {
  content = "";
  reasoning = "";
  tokens = [];  // they spell the reasoning too
  node = element("div", {className: "answer", dir: "auto"});
  #lead;
  #isMarkdown;
  #view = null;  // "tokens", "markdown" or "text"
  #body = null;
  #thoughts = null;
  #numDrawnTokens = 0;
  #timer = null;
  #restsUntil = 0;

  /** `lead` is the user's text, if the answer goes on from it. */
  constructor(lead, isMarkdown) {
    this.#lead = lead;
    this.#isMarkdown = isMarkdown;
    answers.set(this.node, this);
  }

  get text() {
    return this.#lead + this.content;
  }

  add({content, reasoning = "", tokens = []}) {
    this.content += content;
    this.reasoning += reasoning;
    for (const token of tokens) this.tokens.push(token);
    this.#timer ??= setTimeout(() => this.draw(), this.#restsUntil - performance.now());
  }

  draw() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const began = performance.now(), view = this.#wantedView();
    if (view !== this.#view) this.#begin(view);
    if (view === "tokens") this.#drawTokens();
    else this.#drawText();
    const ended = performance.now();
    this.#restsUntil = ended + REST_PER_DRAWING * (ended - began);
  }

  #wantedView() {
    if ($("colours").checked && this.tokens.length) return "tokens";
    return this.#isMarkdown ? "markdown" : "text";
  }

  #begin(view) {
    this.#view = view;
    this.#body = element("div", {className: view === "markdown" ? "markdown" : "verbatim"});
    if (this.#lead) this.#body.append(element("span", {className: "lead"}, this.#lead));
    if (view === "text") this.#body.append("");
    this.#thoughts = null;
    this.#numDrawnTokens = 0;
    this.node.replaceChildren(this.#body);
  }

  /** A token that holds only the start of a character waits for those that complete it. */
  #drawTokens() {
    for (let at = this.#numDrawnTokens; at < this.tokens.length; at++) {
      if (!this.tokens[at].text) continue;
      this.#body.append(tokenSpan(this.tokens.slice(this.#numDrawnTokens, at + 1), this.#numDrawnTokens === 0));
      this.#numDrawnTokens = at + 1;
    }
  }

  #drawText() {
    if (this.reasoning.trim()) this.#drawReasoning();
    if (this.#view === "markdown") return showMarkdown(this.#body, this.content);
    const shown = this.#body.lastChild;
    shown.appendData(this.content.slice(shown.length));
  }

  #drawReasoning() {
    if (!this.#thoughts) {
      this.#thoughts = element("div", {className: "markdown"});
      this.node.prepend(element("details", {open: true}, element("summary", {}, "Reasoning"), this.#thoughts));
    }
    showMarkdown(this.#thoughts, this.reasoning);
  }
}

export function redrawAnswers() {
  for (const node of document.querySelectorAll(".answer")) answers.get(node).draw();
}
