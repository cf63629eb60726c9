// The screen of a model that writes text: its conversation, and the controls that act on it.

import {redrawAnswers} from "./answer.js";
import {attach, readDraft, setDraft} from "./composer.js";
import {Conversation} from "./conversation.js";
import {$, TOUCH, count, show} from "./dom.js";
import {PLAIN_TOKENS, answer, userMessage} from "./generate.js";
import {kindOf, maxPictures} from "./kinds.js";
import {chosenModel, isOffered, load} from "./models.js";
import {obstacleToAsking} from "./monitor.js";
import {keep, save} from "./storage.js";
import {inspect} from "./tokens.js";
import {Turn} from "./turn.js";

const FOLLOW_PIXELS = 40;  // a reader this near the end of the log stays at its end
const EMPTY = {text: "", pictures: []};
const KEPT_FIELDS = ["mode", "temperature", "length", "system"];

let conversation = new Conversation(null);  // the one in view
let atEnd = true, lastScrollTop = 0;

const currentKind = () => kindOf(chosenModel(), $("mode").value);

export function showChat(model) {
  const before = conversation;
  conversation = Conversation.of(model.name);
  if (!isOffered(before.name)) conversation.succeed(before);
  if (model.info) {
    const checkpoint = JSON.stringify([model.card.root, model.info.engine.model, model.info.engine.revision]);
    if (conversation.checkpoint && conversation.checkpoint !== checkpoint) conversation.succeed(conversation);
    conversation.checkpoint = checkpoint;
  }
  if (conversation !== before) {
    $("turns").replaceChildren(conversation.node);
    redrawAnswers();
    show("draft-error", "");
    atEnd = true;
  }
  fitControls();
  showSendButton();
}

export function clearChat() {
  conversation.clear();
  show("draft-error", "");
  inspect(null);
  focusPrompt();
}

async function send() {
  const draft = await readDraft();
  if (conversation.running || !mayAsk(draft, conversation.turns)) return;
  if (!chosenModel().info) {
    if (await loadFirst()) send();
    return;
  }
  setDraft(EMPTY);
  ask(draft);
}

/** The old answer comes back, unless the new attempt gives one too. */
async function tryAgain(old) {
  const asking = conversation;
  if (asking.running || old !== asking.turns.at(-1) || !mayAsk(old.draft, asking.turns.slice(0, -1))) return;
  if (!chosenModel().info) {
    if (await loadFirst()) tryAgain(old);
    return;
  }
  asking.takeBack();
  const turn = await ask(old.draft);
  const isWorse = !turn.hasText || (turn.failure && !old.failure);
  if (!old.hasText || !isWorse) return;
  asking.replace(turn, old);
  old.keepAfter(turn);
  save();
}

async function edit(turn) {
  const begun = await readDraft();
  if (turn !== conversation.turns.at(-1)) return;
  conversation.takeBack();
  const text = [turn.draft.text, begun.text].filter(Boolean).join("\n");
  setDraft({text, pictures: [...turn.draft.pictures.filter(({isLost}) => !isLost), ...begun.pictures]});
  $("prompt").focus();
}

/** Only a loaded model says how it must be asked. Returns whether it is loaded, and still the one in view. */
async function loadFirst() {
  const model = chosenModel(), asking = conversation;
  const failure = await runStoppably(signal => load(model, signal));
  if (asking !== conversation) return false;
  if (failure && failure.name !== "AbortError") show("draft-error", failure.message);
  return !failure;
}

/** Returns what ended the work early, if anything did. */
async function runStoppably(work) {
  const asking = conversation;
  asking.running = new AbortController();
  showSendButton();
  try {
    await work(asking.running.signal);
    return null;
  } catch (error) {
    return error;
  } finally {
    asking.running = null;
    showSendButton();
  }
}

/** Otherwise says, beside the draft, what is in the way. */
function mayAsk(draft, earlier) {
  const obstacle = obstacleToAsking() || obstacleInDraft(draft, earlier) || obstacleInSettings();
  show("draft-error", obstacle);
  return !obstacle;
}

function obstacleInDraft({text, pictures}, earlier) {
  const model = chosenModel(), engine = model.info?.engine, kind = currentKind(), most = maxPictures(model, kind);
  const repeated = kind.remembers ? earlier.filter(turn => turn.messages.length) : [];
  const numPictures = pictures.length + repeated.flatMap(turn => turn.draft.pictures).length;
  if (kind.measures) return "This model writes no text.";
  if (engine && !engine.tokenizer) return "This server has no tokenizer, so it takes token ids and no text.";
  if (pictures.some(({isLost}) => isLost)) return "The reload did not keep this message’s file. Choose Edit, and add it again.";
  if (pictures.some(({file}) => Boolean(file) !== Boolean(kind.listens))) return "This model cannot take that file. Remove it.";
  if (kind.listens && !pictures.length) return "Add a recording first.";
  if (engine?.encoder === "image" && !pictures.length) return "Add a picture first. This model reads one.";
  if (!text.trim() && !pictures.length) return "Type something first.";
  if (kind.listens && pictures.length > 1) return "Send one recording at a time. Remove the others.";
  if (!engine) return "";
  if (pictures.length && !most) return "Only text can be sent here. Remove the picture.";
  if (numPictures > most) {
    return `This server takes ${count(most, "picture")} in a conversation. Remove one, or start a new conversation.`;
  }
  return "";
}

function obstacleInSettings() {
  if (!$("temperature").validity.valid) return "In the settings, Temperature must be 0 or more, or empty.";
  if (!$("length").validity.valid) return "In the settings, Max tokens must be a whole number from 1, or empty.";
  return "";
}

async function ask(draft) {
  const model = {...chosenModel()}, kind = currentKind();
  const messages = [...kind.remembers ? earlierMessages() : [], userMessage(draft)];
  const setting = id => $(id).value ? $(id).valueAsNumber : undefined;
  const settings = {temperature: setting("temperature"), max_tokens: setting("length")};
  const turn = new Turn(draft, kind);
  conversation.add(turn);
  atEnd = true;
  focusPrompt();
  const failure = await runStoppably(async signal => {
    for await (const pieces of answer(model, kind, draft, messages, settings, signal)) {
      for (const piece of pieces) turn.add(piece);
      turn.showSpeed();
    }
  });
  turn.end(failure, model.info.engine.max_model_len, settings.max_tokens);
  save();
  return turn;
}

function earlierMessages() {
  const messages = conversation.turns.flatMap(turn => turn.messages), system = $("system").value;
  return system.trim() ? [{role: "system", content: system}, ...messages] : messages;
}

function fitControls() {
  const model = chosenModel();
  if (!model) return;
  const kind = currentKind(), {chat, engine} = model.info ?? {chat: !kind.listens, engine: {}};
  show("headline", kind.headline);
  show("about", kind.about);
  show("prompt-label", kind.label);
  $("attach").hidden = !maxPictures(model, kind);
  show("attach", kind.listens ? "Recording" : "Picture");
  $("image").accept = kind.listens ? "audio/*,video/*" : "image/*";
  $("colours-field").hidden = Boolean(kind.listens);
  $("mode-field").hidden = !chat || Boolean(engine.encoder);
  $("system-field").hidden = !kind.remembers;
  showDefaults(engine, kind);
}

function showDefaults({defaults, encoder}, kind) {
  if (!defaults) {
    $("temperature").placeholder = $("length").placeholder = "default";
    return;
  }
  $("temperature").placeholder = defaults.use_beam_search ? `${defaults.best_of} beams` : defaults.temperature ?? 1;
  $("length").placeholder = defaults.max_tokens ?? (kind.continues && !encoder ? PLAIN_TOKENS : "all that fit");
}

function showSendButton() {
  show("send", conversation.running ? "Stop" : "Send");
}

function focusPrompt() {
  if (!TOUCH.matches) $("prompt").focus();  // a phone would cover the answer with its keyboard
}

function addFiles(files) {
  const model = chosenModel();
  if (!model) return show("draft-error", obstacleToAsking());
  const kind = currentKind();
  attach([...files], maxPictures(model, kind), model.info?.max_body_bytes ?? Infinity, kind.listens);
}

$("send").onclick = () => {
  if (conversation.running) conversation.running.abort();
  else send();
};
$("prompt").onkeydown = event => {
  const sends = event.ctrlKey || event.metaKey || !(event.shiftKey || TOUCH.matches);
  if (event.key !== "Enter" || event.isComposing || !sends) return;
  event.preventDefault();
  send();
};
$("turns").onclick = ({target}) => {
  const turn = conversation.turns.at(-1);
  if (target === turn?.againButton) tryAgain(turn);
  if (target === turn?.editButton) edit(turn);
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
$("mode").onchange = fitControls;
$("colours").onchange = () => {
  inspect(null);
  redrawAnswers();
};
$("log").onscroll = ({target: log}) => {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS) atEnd = true;
  else if (log.scrollTop < lastScrollTop) atEnd = false;  // only scrolling up leaves the end, and growing does not
  lastScrollTop = log.scrollTop;
};
const follower = new ResizeObserver(() => atEnd && $("log").scrollTo(0, $("log").scrollHeight));
for (const id of ["log", "turns"]) follower.observe($(id));

for (const id of KEPT_FIELDS) keep(id, () => $(id).value, value => { $(id).value = value; });
keep("colours", () => $("colours").checked, checked => { $("colours").checked = checked; });
keep("draft", () => $("prompt").value, text => setDraft({text, pictures: []}));
focusPrompt();
