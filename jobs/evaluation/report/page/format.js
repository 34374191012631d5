// Numbers and labels, short enough to fit and long enough to tell apart.

const LABEL_LENGTH = 24;
const WORD_LENGTH = 16;
const BREAK = /[\s/\\,]/;

const distinct = (values) => [...new Set(values)];
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const count = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const clipped = (text, length) => (text.length > length ? `${text.slice(0, length).toWellFormed()}…` : text);
const visible = (value) => value || "(empty)";
const sentence = (text) => text[0].toUpperCase() + text.slice(1);
const anyOf = (texts) => texts.map((text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|"); // As a pattern.

const PLAIN = new Intl.NumberFormat("en", {
  maximumFractionDigits: 2,
  maximumSignificantDigits: 3,
  roundingPriority: "morePrecision",
});

function figure(number) {
  const size = Math.abs(number);
  return size && (size < 1e-4 || size >= 1e7) ? number.toExponential(2) : PLAIN.format(number);
}

// Long values keep only the words at which they part from each other: `checkpoint-200` of a path.
function shortLabels(given) {
  const values = given.map(visible);
  if (values.every((value) => value.length <= LABEL_LENGTH)) return values;
  // A single word, such as a baseline's `null`, stays whole and has no say in the others' labels.
  const words = values.filter((value) => value.length <= WORD_LENGTH && !BREAK.test(value));
  const labels = new Map(words.map((word) => [word, word]));
  const all = distinct(values).filter((value) => !labels.has(value));
  const sharedEnd = all.length > 1 ? sharedEndLength(all) : 0;
  for (const value of all) {
    const forks = all.filter((other) => other !== value).map((other) => firstDifference(value, other));
    const telling = /^\S+$/.test(value) ? Math.max(0, value.length - LABEL_LENGTH) : 0; // A lone path's end.
    const label = excerpt(value, forks.length ? forks : [telling], value.length - sharedEnd);
    const isTaken = [...labels.values()].includes(label);
    labels.set(value, isTaken ? `${label} (${labels.size + 1})` : label);
  }
  return values.map((value) => labels.get(value));
}

function firstDifference(one, other) {
  let place = 0;
  while (place < one.length && one[place] === other[place]) place++;
  return place;
}

function sharedEndLength(values) {
  const [first, ...others] = values.map((value) => value.split("").reverse());
  return Math.min(...others.map((other) => firstDifference(first, other)));
}

function excerpt(value, forks, lastDifference) {
  const wordEdge = (place, step) => {
    const limit = Math.max(0, Math.min(value.length, place + step * WORD_LENGTH));
    while (place !== limit && !BREAK.test(value[step < 0 ? place - 1 : place])) place += step;
    return place;
  };
  let [text, end] = ["", 0];
  for (const fork of distinct(forks).sort((a, b) => a - b)) {
    const start = Math.max(end, wordEdge(fork, -1));
    const stop = Math.max(end, wordEdge(Math.max(fork, Math.min(lastDifference, start + LABEL_LENGTH)), 1));
    const isWhole = start === end || (!text && value[start - 1] === "/");
    text += (isWhole ? "" : "…") + value.slice(start, stop);
    end = stop;
  }
  return (text + (end === value.length || value[end] === "/" ? "" : "…")).toWellFormed();
}
