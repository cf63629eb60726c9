// The draft: the text and pictures that have not been sent yet.

import {$, element, number, show} from "./dom.js";

let pictures = [];  // `{name, url}`, or for a recording `{name, file}`
let reading = Promise.resolve();  // until the files chosen so far are among them

export async function readDraft() {
  await reading;
  return {text: $("prompt").value, pictures};
}

export function setDraft(draft) {
  $("prompt").value = draft.text;
  showPictures(draft.pictures);
  onTyping();
}

/** Adds files to the draft. If the model takes just one, a new one replaces that of an earlier choice. */
export function attach(files, most, maxBytes, areRecordings) {
  const room = areRecordings ? maxBytes : maxBytes * 3 / 4;  // a picture is sent in base64
  reading = reading.then(async () => {
    const problems = [];
    let added = 0;
    for (const file of files) {
      try {
        if (!most) throw new Error("only text can be sent here");
        if (most === 1 && added) throw new Error(`this model takes one ${areRecordings ? "recording" : "picture"} at a time`);
        if (file.size > room) throw new Error(`the server takes files of up to ${number(room / 1024)} KiB`);
        const picture = areRecordings ? {name: file.name, file} : {name: file.name, url: await dataUrl(file)};
        showPictures(most === 1 ? [picture] : [...pictures, picture]);
        added++;
      } catch (error) {
        problems.push(`${file.name} was not added: ${error.message}.`);
      }
    }
    show("draft-error", problems.join(" "));
  });
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("it cannot be read"));
    reader.readAsDataURL(file);
  });
}

export function preview({name, url, isLost}) {
  if (isLost) return element("b", {className: "file"}, `${name} (not kept)`);
  return url ? element("img", {src: url, alt: name}) : element("b", {className: "file"}, name);
}

function showPictures(chosen) {
  pictures = chosen;
  $("pictures").replaceChildren(...chosen.map(picture => {
    const onclick = () => {
      showPictures(pictures.filter(other => other !== picture));
      show("draft-error", "");
      $("attach").focus();
    };
    return element("button", {type: "button", ariaLabel: `Remove ${picture.name}`, onclick}, preview(picture), "✕");
  }));
}

function onTyping() {
  const field = $("prompt");
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight + field.offsetHeight - field.clientHeight}px`;
  show("draft-error", "");
}

$("prompt").oninput = onTyping;
$("attach").onclick = () => $("image").click();
