// Whatever comes from the user, the server or the model goes through these, so it is text and never markup.

export const $ = id => document.getElementById(id);

export const TOUCH = matchMedia("(pointer: coarse)");

export function show(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;  // or a screen reader would repeat it
}

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const number = value => Math.round(value).toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
