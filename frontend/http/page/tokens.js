// An answer's tokens, coloured by their chance. Pointing at one, tapping it or reaching it by keyboard shows its
// alternatives. An answer is one stop for Tab, and the arrow keys move within it.

import {$, element} from "./dom.js";

const MARGIN = 8;
const tokensOf = new WeakMap();  // a span has several tokens where one character is split among them
let inspected = null;

/** Each token is `{text, name, logprob, others}`. `text` is what it adds to the answer, and `others` are `[name, logprob]`. */
export function tokenSpan(tokens, isFirst) {
  const text = tokens.map(token => token.text).join("");
  const span = element("span", {className: "token", tabIndex: isFirst ? 0 : -1}, text);
  span.classList.toggle("break", /^[\r\n]/.test(text));  // or there would be nothing to tap
  span.style.setProperty("--chance", Math.exp(tokens.reduce((sum, token) => sum + token.logprob, 0)));
  tokensOf.set(span, tokens);
  return span;
}

export function inspect(span) {
  inspected?.removeAttribute("aria-describedby");
  inspected = tokensOf.has(span) ? span : null;
  $("alternatives").hidden = !inspected;
  if (!inspected) return;
  span.setAttribute("aria-describedby", "alternatives");
  $("alternatives").replaceChildren(...tokensOf.get(span).flatMap(rows));
  place();
}

function rows({name, logprob, others}, at, tokens) {
  const heading = tokens.length > 1 ? `Token ${at + 1} of ${tokens.length} in this character` : "The likeliest tokens here";
  const isChosen = other => other[0] === name && other[1] === logprob;
  const listed = others.some(isChosen) ? others : [...others, [name, logprob]];
  return [element("small", {}, heading), ...listed.toSorted((a, b) => b[1] - a[1]).map(other => {
    const chance = Math.exp(other[1]), percent = chance < .0005 ? "<0.1%" : `${(100 * chance).toFixed(1)}%`;
    const row = element("div", {}, element("code", {}, JSON.stringify(other[0])), isChosen(other) ? `✓ ${percent}` : percent);
    row.classList.toggle("chosen", isChosen(other));
    row.style.setProperty("--chance", chance);
    return row;
  })];
}

/** Below the token if there is room and otherwise above it, and always within the window. */
function place() {
  const box = $("alternatives"), token = inspected.getClientRects()[0], log = $("log").getBoundingClientRect();
  box.hidden = !token || token.bottom < log.top || token.top > log.bottom;
  if (box.hidden) return;
  const fitsBelow = token.bottom + box.offsetHeight + 2 * MARGIN < innerHeight;
  const top = fitsBelow ? token.bottom + MARGIN : token.top - MARGIN - box.offsetHeight;
  box.style.top = `${Math.max(MARGIN, top)}px`;
  box.style.left = `${Math.max(MARGIN, Math.min(token.left, innerWidth - box.offsetWidth - MARGIN))}px`;
}

document.addEventListener("focusin", event => inspect(event.target));
document.addEventListener("pointerup", event => inspect(event.target));
document.addEventListener("pointermove", ({pointerType, target}) => {
  if (pointerType === "mouse" && target !== inspected) inspect(target);
});
for (const type of ["scroll", "resize"]) addEventListener(type, () => inspected && place(), {capture: true});
document.addEventListener("keydown", event => {
  if (event.key === "Escape") inspect(null);
  const span = event.target;
  if (!tokensOf.has(span) || event.altKey || event.metaKey) return;
  const all = [...span.parentNode.querySelectorAll(".token")], at = all.indexOf(span);
  const next = all[{ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: all.length - 1}[event.key]];
  if (!next) return;
  event.preventDefault();
  for (const other of all) other.tabIndex = other === next ? 0 : -1;
  next.focus();
});
