// The conversations, of which each model has its own.

import {element} from "./dom.js";
import {keep} from "./storage.js";
import {Turn} from "./turn.js";

const conversations = new Map();  // by the model's name

export class Conversation {
  turns = [];
  node = element("div");
  running = null;  // the AbortController of the answer that is arriving
  checkpoint = null;  // what the model's name stood for when it was last seen loaded

  constructor(name) {
    this.name = name;
  }

  static of(name) {
    if (!conversations.has(name)) conversations.set(name, new Conversation(name));
    return conversations.get(name);
  }

  add(turn) {
    this.turns.push(turn);
    this.node.append(turn.node);
  }

  takeBack() {
    this.turns.pop().node.remove();
  }

  replace(turn, other) {
    turn.node.replaceWith(other.node);
    this.turns = this.turns.map(each => each === turn ? other : each);
  }

  clear() {
    this.running?.abort();
    this.turns = [];
    this.node.replaceChildren();
  }

  /** What was said to a model that is gone stays in view, and is not sent to this one. `old` may be this itself. */
  succeed(old) {
    if (!old.node.hasChildNodes()) return;
    const words = `The server now runs another model, ${this.name}. A new conversation starts here.`;
    const divider = element("p", {className: "divider", role: "status"}, words);
    const said = [...old.node.childNodes];
    old.turns = [];
    this.node.prepend(...said, divider);
  }
}

function snapshot(detail) {
  const begun = [...conversations.values()].filter(({turns}) => turns.length);
  return begun.map(({name, checkpoint, turns}) => ({name, checkpoint, turns: turns.map(turn => turn.snapshot(detail))}));
}

function restore(stored) {
  for (const {name, checkpoint, turns} of stored) {
    const conversation = Object.assign(Conversation.of(name), {checkpoint});
    for (const turn of turns.map(Turn.restore)) conversation.add(turn);
  }
}

keep("conversations", snapshot, restore);
