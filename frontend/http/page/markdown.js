// Shows a model's Markdown. markdown-it only parses it: the elements are made here, one by one, and no string is ever
// read as HTML. So a model's HTML stays text, a link goes only to the web or to mail, and no image is fetched.

import {copyButton} from "./copy.js";
import {element} from "./dom.js";
import MarkdownIt from "./markdown-it.js";

const parser = new MarkdownIt({html: false, linkify: true});
parser.validateLink = url => /^(https?:\/\/|mailto:)/i.test(url);  // any other link stays as it was written
parser.disable("reference");  // or a list of sources, as in "[1]: https://…", would vanish

/** Changes only what differs, so that a selection, the focus and a click survive while the text grows. */
export function showMarkdown(target, text) {
  update(target, build(parser.parse(text, {}), element("div")));
}

function build(tokens, root) {
  const open = [root];
  for (const token of tokens) {
    if (token.hidden) continue;  // the paragraphs of a tight list
    const parent = open.at(-1);
    if (token.nesting > 0) open.push(parent.appendChild(container(token)));
    else if (token.nesting < 0) open.pop();
    else if (token.type === "inline") build(token.children, parent);
    else parent.append(leaf(token, parent));
  }
  return root;
}

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  const made = element(token.tag);
  if (token.level === 0 && token.block) made.dir = "auto";
  if (token.attrGet("start") !== null) made.start = token.attrGet("start");
  if (token.attrGet("style")) made.className = token.attrGet("style").replace("text-align:", "align-");
  return made;
}

function leaf(token, parent) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token);
    case "code_inline":
      return element("code", {}, token.content);
    case "softbreak":
    case "hardbreak":
      return element("br");
    case "hr":
      return element("hr");
    case "image": {
      const words = token.content ? `Image: ${token.content}` : "Image";
      return parent.closest("a") ? words : link(token.attrGet("src"), words);
    }
    default:
      return token.content;
  }
}

function link(href, ...children) {
  return element("a", {href, title: href, target: "_blank", rel: "noopener noreferrer"}, ...children);
}

function codeBlock({info, content}) {
  const [language] = info.trim().split(/\s/);
  const copy = copyButton("the code", button => button.closest("figure").querySelector("code").textContent);
  // Without its last line break, a command that is pasted into a shell does not run by itself.
  const code = element("code", {}, content.replace(/\n$/, ""));
  return element("figure", {className: "code", dir: "ltr"},
    element("figcaption", {}, element("span", {}, language), copy),
    element("pre", {}, code));
}

function update(shown, wanted) {
  const old = [...shown.childNodes], fresh = [...wanted.childNodes];
  for (const node of old.slice(fresh.length)) node.remove();
  fresh.forEach((node, at) => {
    if (at >= old.length) shown.append(node);
    else if (!old[at].isEqualNode(node)) updateNode(old[at], node);
  });
}

function updateNode(shown, wanted) {
  if (shown instanceof Text && wanted instanceof Text && wanted.data.startsWith(shown.data)) {
    shown.appendData(wanted.data.slice(shown.length));
  } else if (!shown.cloneNode().isEqualNode(wanted.cloneNode())) {
    shown.replaceWith(wanted);
  } else if (shown.tagName !== "BUTTON") {  // which may be saying "Copied"
    update(shown, wanted);
  }
}
