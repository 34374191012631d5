// The report's data, what the reader has chosen, and the only ways in which text enters the page.
"use strict";

const $ = (id) => document.getElementById(id);
const report = JSON.parse($("data").textContent);
const view = { metric: 0, axis: 0, page: 0, groups: report.filters.map(() => null), rows: report.rows };

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(2).filter(Boolean));
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const show = (id, ...children) => $(id).replaceChildren(...children.flat(2).filter(Boolean));

const count = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const decimal = (number) => number.toFixed(Math.abs(number) < 100 ? 3 : 1);
const clipped = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);
const options = (names) => names.map((name, value) => html("option", { value }, name || "(empty)"));

// A sample is null while it is missing. A score is a number, the scorer's error, or null.
function scoreOf(sample) {
  const score = sample?.scores?.[view.metric];
  return typeof score === "number" ? score : null;
}

function overall(point) {
  return report.metrics[view.metric]?.lines.find((line) => line.point === point && line.column === null);
}
