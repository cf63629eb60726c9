// The frame around the screens. It shows the one that suits the chosen model.

import {clearChat, showChat} from "./chat.js";
import {$, show} from "./dom.js";
import {kindOf} from "./kinds.js";
import {onModel} from "./models.js";
import {watch} from "./monitor.js";
import {clearForm, showForm} from "./retrieval.js";
import {useKey} from "./server.js";
import {save} from "./storage.js";

const showsForm = () => document.body.classList.contains("measuring");

function showScreen(model) {
  const kind = kindOf(model), wasTyping = document.activeElement === $("prompt");
  document.body.classList.toggle("measuring", Boolean(kind.measures));
  $("new").ariaLabel = kind.measures ? "Clear" : "New conversation";
  showChat(model);
  if (kind.measures) showForm(model, kind);
  if (kind.measures && wasTyping) $("subject").focus();
  showPanel(isPanelOpen());
}

function isPanelOpen() {
  return document.body.classList.contains("panel-open");
}

function showPanel(open) {
  $("toggle").ariaExpanded = document.body.classList.toggle("panel-open", open);
  if (open) show("toggle", "Done");
  else show("toggle", showsForm() ? "Server" : "Settings");
}

// The second half of a double click would undo the first, or hit the button that has moved under the pointer.
document.addEventListener("click", event => {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}, {capture: true});
$("key").onchange = $("lock").onsubmit = event => {
  event.preventDefault();
  useKey($("key").value);
  show("draft-error", "");
};
$("new").onclick = () => {
  showPanel(false);
  if (showsForm()) clearForm();
  else clearChat();
  save();
};
$("toggle").onclick = () => showPanel(!isPanelOpen());
onModel(showScreen);
watch();
