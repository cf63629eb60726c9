// The conversation, and the controls that act on it.

import {attach, readDraft, setDraft} from "./composer.js";
import {$, count, element, show} from "./dom.js";
import {PLAIN_TOKENS, answer, kindOf, maxPictures, userMessage} from "./generate.js";
import {watch} from "./monitor.js";
import {linesOf} from "./retrieval.js";
import {useKey} from "./server.js";
import {inspect} from "./tokens.js";
import {Turn} from "./turn.js";

const FOLLOW_PIXELS = 40;  // a reader this near the end of the log stays at its end
const EMPTY = {text: "", pictures: []};
const TOUCH = matchMedia("(pointer: coarse)");

let info = null;  // the server's last description of its model
let turns = [];  // those of the present conversation
let running = null;  // the AbortController of the answer that is arriving
let atEnd = true, lastScrollTop = 0;

const currentKind = () => kindOf(info, $("mode").value);

async function send() {
  const draft = await readDraft();
  if (running || !mayAsk(draft, turns)) return;
  setDraft(EMPTY);
  ask(draft);
}

/** The old answer comes back, unless the new attempt gives one too. */
async function tryAgain(old) {
  if (old !== turns.at(-1) || !mayAsk(old.draft, turns.slice(0, -1))) return;
  takeBack();
  const turn = await ask(old.draft);
  const isWorse = !turn.hasText || (turn.failure && !old.failure);
  if (!old.hasText || !isWorse) return;
  turn.node.replaceWith(old.node);
  turns = turns.map(each => each === turn ? old : each);
  old.keepAfter(turn);
}

async function edit(turn) {
  const begun = await readDraft();
  if (turn !== turns.at(-1)) return;
  takeBack();
  const {text, pictures} = turn.draft;
  setDraft({text: [text, begun.text].filter(Boolean).join("\n"), pictures: [...pictures, ...begun.pictures]});
  $("prompt").focus();
}

function takeBack() {
  turns.pop().node.remove();
}

function startAnew() {
  running?.abort();
  turns = [];
  $("turns").replaceChildren();
  show("draft-error", "");
  openPanel(false);
  inspect(null);
  focusPrompt();
}

/** Otherwise says, beside the draft, what is in the way. */
function mayAsk(draft, earlier) {
  const obstacle = obstacleTo(draft, earlier);
  show("draft-error", obstacle);
  return !obstacle;
}

function obstacleTo({text, pictures}, earlier) {
  if (!$("lock").hidden) return "Enter the API key first.";
  if (!info) return "The server has not answered yet.";
  const kind = currentKind(), most = maxPictures(info, kind);
  const before = kind.remembers ? earlier.filter(turn => turn.messages.length).flatMap(turn => turn.draft.pictures) : [];
  if (!info.engine.tokenizer) return "This server has no tokenizer, so it takes token ids and no text.";
  if (pictures.some(({file}) => Boolean(file) !== Boolean(kind.listens))) return "This model cannot take that file. Remove it.";
  if (kind.listens && !pictures.length) return "Add a recording first.";
  if (info.engine.encoder === "image" && !pictures.length) return "Add a picture first. This model reads one.";
  if (!text.trim() && !pictures.length) return "Type something first.";
  if (kind.needsLines && linesOf(text).length < 2) return "Put a passage on the line below the question. Shift+Enter starts a new line.";
  if (kind.listens && pictures.length > 1) return "Send one recording at a time. Remove the others.";
  if (pictures.length && !most) return "Only text can be sent here. Remove the picture.";
  if (before.length + pictures.length > most) return `This server takes ${count(most, "picture")} in a conversation. Remove one, or start a new conversation.`;
  if (kind.measure) return "";
  if (!$("temperature").validity.valid) return "In the settings, Temperature must be 0 or more, or empty.";
  if (!$("length").validity.valid) return "In the settings, Max tokens must be a whole number from 1, or empty.";
  return "";
}

async function ask(draft) {
  const asked = info, kind = currentKind(), system = $("system").value;
  const earlier = [...system.trim() ? [{role: "system", content: system}] : [], ...turns.flatMap(turn => turn.messages)];
  const messages = [...kind.remembers ? earlier : [], userMessage(draft)];
  const setting = id => $(id).value ? $(id).valueAsNumber : undefined;
  const settings = {temperature: setting("temperature"), max_tokens: setting("length")};
  const turn = new Turn(draft, kind, {"Try again": tryAgain, "Edit": edit});
  turns.push(turn);
  $("turns").append(turn.node);
  atEnd = true;
  focusPrompt();
  running = new AbortController();
  show("send", "Stop");
  let failure = null;
  try {
    const {signal} = running;
    for await (const pieces of answer(asked, kind, draft, messages, settings, signal)) {
      for (const piece of pieces) turn.add(piece);
      turn.showSpeed();
    }
  } catch (error) {
    failure = error;
  }
  turn.end(failure, asked.engine.max_model_len, settings.max_tokens);
  running = null;
  show("send", "Send");
  return turn;
}

function onInfo(described) {
  const identity = ({model_id, engine}) => JSON.stringify([model_id, engine.model, engine.revision]);
  if ($("turns").hasChildNodes() && identity(described) !== identity(info)) {
    const words = `The server now runs another model, ${described.model_id}. A new conversation starts here.`;
    $("turns").append(element("p", {className: "divider", role: "status"}, words));
    turns = [];
  }
  info = described;
  fitControls();
}

function fitControls() {
  if (!info) return;
  const kind = currentKind(), {defaults, encoder} = info.engine;
  show("headline", kind.headline);
  show("about", kind.listens || kind.measure ? kind.about : `${kind.about} Redder tokens were less likely. Select one to see what else the model considered.`);
  show("prompt-label", kind.label);
  $("attach").hidden = !maxPictures(info, kind);
  show("attach", kind.listens ? "Recording" : "Picture");
  $("image").accept = kind.listens ? "audio/*,video/*" : "image/*";
  $("settings").hidden = Boolean(kind.measure);
  $("mode-field").hidden = !info.chat || Boolean(encoder);
  $("system-field").hidden = !kind.remembers;
  $("temperature").placeholder = defaults.use_beam_search ? `${defaults.best_of} beams` : defaults.temperature ?? 1;
  $("length").placeholder = defaults.max_tokens ?? (kind.continues && !encoder ? PLAIN_TOKENS : "all that fit");
}

function focusPrompt() {
  if (!TOUCH.matches) $("prompt").focus();  // a phone would cover the answer with its keyboard
}

function openPanel(open) {
  $("toggle").ariaExpanded = document.body.classList.toggle("panel-open", open);
  show("toggle", open ? "Done" : "Settings");
}

function addFiles(files) {
  if (info) attach([...files], maxPictures(info, currentKind()), info.max_body_bytes, currentKind().listens);
  else show("draft-error", "The server has not answered yet.");
}

// The second half of a double click would undo the first, or hit the button that has moved under the pointer.
document.addEventListener("click", event => {
  if (event.detail > 1 && event.target.closest("button")) event.stopPropagation();
}, {capture: true});
$("send").onclick = () => {
  if (running) running.abort();
  else send();
};
$("prompt").onkeydown = event => {
  const sends = event.ctrlKey || event.metaKey || !(event.shiftKey || TOUCH.matches);
  if (event.key !== "Enter" || event.isComposing || !sends) return;
  event.preventDefault();
  send();
};
$("image").onchange = () => {
  addFiles($("image").files);
  $("image").value = "";  // so that the same file can be chosen again
};
$("prompt").onpaste = event => {
  // Office programs copy a picture of the text along with it.
  if (!event.clipboardData.getData("text/plain")) addFiles(event.clipboardData.files);
};
document.ondragover = document.ondrop = event => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();  // or the browser would leave the conversation to show the file
  if (event.type === "drop") addFiles(event.dataTransfer.files);
};
$("key").onchange = $("lock").onsubmit = event => {
  event.preventDefault();
  useKey($("key").value);
  show("draft-error", "");
};
$("new").onclick = startAnew;
$("mode").onchange = fitControls;
$("toggle").onclick = () => openPanel(!document.body.classList.contains("panel-open"));
$("log").onscroll = ({target: log}) => {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS) atEnd = true;
  else if (log.scrollTop < lastScrollTop) atEnd = false;  // only scrolling up leaves the end, and growing does not
  lastScrollTop = log.scrollTop;
};
const follower = new ResizeObserver(() => atEnd && $("log").scrollTo(0, $("log").scrollHeight));
for (const id of ["log", "turns"]) follower.observe($(id));
focusPrompt();
watch(onInfo);
