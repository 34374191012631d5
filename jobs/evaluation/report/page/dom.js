// The only ways in which text enters the page. None of them parses it.

const $ = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter(Boolean);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== undefined && value !== false) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const show = (id, ...children) => $(id).replaceChildren(...present(children));

const classes = (...names) => present(names).join(" ");
const numberedOptions = (labels) => labels.map((label, value) => html("option", { value }, label));
const prose = (text, kind) => html("div", { class: classes("prose", kind), dir: "auto" }, text);
const caption = (text) => html("div", { class: "caption" }, text);
