// A button that copies a text, and says whether it did.

import {$, element} from "./dom.js";

const NOTICE_MS = 1500;

/** `getText` is called with the button at each click. */
export function copyButton(what, getText) {
  const button = element("button", {type: "button", className: "copy", ariaLabel: `Copy ${what}`}, "Copy");
  let timer = null;
  button.onclick = async () => {
    const outcome = await copy(getText(button)) ? "Copied" : "Not copied";
    button.textContent = $("announcer").textContent = outcome;
    clearTimeout(timer);
    timer = setTimeout(() => {
      button.textContent = "Copy";
      $("announcer").textContent = "";
    }, NOTICE_MS);
  };
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copySelected(text);  // a page that came over plain HTTP from another machine has no `navigator.clipboard`
  }
}

function copySelected(text) {
  const focused = document.activeElement;
  const field = element("textarea", {className: "unseen", value: text, readOnly: true});
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused?.focus({preventScroll: true});
  return isCopied;
}
