// What a reload keeps. It lies in the tab's session storage, so two tabs never overwrite each other, and it is gone
// when the tab is closed. Only what is given to `keep` is stored, and the API key never is.

import {show} from "./dom.js";

const KEY = `tercet-1:${location.pathname}`;  // a proxy may put several servers at one origin
const NOT_KEPT = "The browser’s storage is full or blocked, so a reload will lose what is on this page.";
// Tried in this order, until one fits.
const DETAILS = [
  {tokens: true, pictures: true},
  {tokens: false, pictures: true},
  {tokens: false, pictures: false},
];

const snapshots = new Map();
let isLeaving = false;  // a browser breaks the connections of a page that it leaves, and that is not worth keeping

/** `restore` is called now with what `snapshot(detail)` returned before the reload, if there was one. */
export function keep(name, snapshot, restore) {
  snapshots.set(name, snapshot);
  try {
    const stored = JSON.parse(sessionStorage.getItem(KEY))?.[name];
    if (stored !== undefined) restore(stored);
  } catch {
    // Storage that is blocked or damaged must not stop the page.
  }
}

export function save() {
  if (isLeaving) return;
  const isKept = DETAILS.some(detail => succeeds(() => write(detail)));
  if (!isKept) succeeds(() => sessionStorage.removeItem(KEY));  // or a reload would pass an older state off as the last
  show("unkept", isKept ? "" : NOT_KEPT);
}

function write(detail) {
  const parts = [...snapshots].map(([name, snapshot]) => [name, snapshot(detail)]);
  sessionStorage.setItem(KEY, JSON.stringify(Object.fromEntries(parts)));
}

function succeeds(action) {
  try {
    action();
    return true;
  } catch {
    return false;
  }
}

addEventListener("beforeunload", () => {
  save();
  isLeaving = true;
});
for (const sign of ["pageshow", "pointerdown", "keydown"]) addEventListener(sign, () => { isLeaving = false; }, true);
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", () => document.hidden && save());  // a phone discards hidden tabs
