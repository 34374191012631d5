// The chart of score against a swept setting, and the table beside it.
"use strict";

const PLOT = { left: 52, right: 624, top: 12, bottom: 186 };
const SERIES_COLOURS = 8;

// A single run has no swept setting, so it is charted against a column of its input.
const isSingle = report.points.length === 1;
const axes = isSingle ? report.filters : report.varied;
const labelsOf = (line) => (isSingle ? [line.value ?? "all rows"] : report.points[line.point].values);
const leftOut = (line) => line.failed + line.missing + line.unscored;

// Means are worked out for each column alone, so they follow the first filter that is set.
function chosenGroup() {
  const filter = isSingle ? -1 : view.groups.findIndex((value) => value !== null);
  return filter < 0 ? [null, null] : [report.filters[filter], view.groups[filter]];
}

function renderScores() {
  const metric = report.metrics[view.metric];
  if (!metric) return;
  const [column, value] = chosenGroup();
  const chosen = metric.lines.filter((line) => line.column === column && line.value === value);
  const byColumn = isSingle ? metric.lines.filter((line) => line.column === axes[view.axis]) : [];
  renderChart((isSingle ? byColumn : chosen).filter((line) => line.mean !== null));
  renderSummary([...chosen, ...byColumn]);
  show(
    "summary-note",
    `${metric.description[0].toUpperCase()}${metric.description.slice(1)}`,
    column !== null && `, where ${column} is ${value}`,
    `. ${metric.lower_is_better ? "Lower" : "Higher"} is better. Intervals are over prompts.`,
    chosen.some(leftOut) && " * Failed, missing and unscored samples are not in the mean.",
  );
}

function renderSummary(lines) {
  const interval = (line) => (line.low === null ? "–" : `${decimal(line.low)} – ${decimal(line.high)}`);
  const tallies = ["scored", "failed", "missing", "unscored"];
  const names = isSingle ? [axes[view.axis]] : axes;
  const row = (line) =>
    html(
      "tr",
      { class: line.best ? "best" : "" },
      labelsOf(line).map((text) => html("td", { title: text }, clipped(text, 40))),
      html("td", { class: "number" }, line.mean === null ? "–" : decimal(line.mean), leftOut(line) && "*"),
      html("td", { class: "number" }, interval(line)),
      tallies.map((name) =>
        html("td", { class: `number ${name === "scored" ? "" : line[name] ? "bad" : "quiet"}` }, count(line[name])),
      ),
    );
  const head = [
    names.map((name) => html("th", {}, name)),
    ["mean", "95% interval", ...tallies].map((name) => html("th", { class: "number" }, name)),
  ];
  show("summary", html("thead", {}, html("tr", {}, ...head)), html("tbody", {}, lines.map(row)));
}

function niceTicks(low, high) {
  if (low === high) [low, high] = [low - 0.5, high + 0.5];
  const rough = (high - low) / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size >= rough);
  const first = Math.floor(low / step + 1e-9);
  const length = Math.ceil(high / step - 1e-9) - first + 1;
  return Array.from({ length }, (_, index) => Number(((first + index) * step).toPrecision(10)));
}

// Numbers lie to scale, and anything else at equal steps.
function horizontalScale(values) {
  const isNumeric = values.every((value) => value.trim() && Number.isFinite(Number(value)));
  const place = (value) => (isNumeric ? Number(value) : values.indexOf(value));
  const [low, high] = [Math.min(...values.map(place)), Math.max(...values.map(place))];
  const margin = isNumeric ? 36 : (PLOT.right - PLOT.left) / values.length / 2;
  const share = (value) => (low === high ? 0.5 : (place(value) - low) / (high - low));
  return { isNumeric, x: (value) => PLOT.left + margin + share(value) * (PLOT.right - PLOT.left - 2 * margin) };
}

function renderChart(lines) {
  if (!lines.length) return [show("chart"), show("legend")];
  const valueOf = (line) => labelsOf(line)[isSingle ? 0 : view.axis];
  const seriesOf = (line) =>
    report.varied
      .map((key, index) => `${key}=${labelsOf(line)[index]}`)
      .filter((_, index) => index !== view.axis)
      .join(" ");
  const values = [...new Set(lines.map(valueOf))];
  const { isNumeric, x } = horizontalScale(values);
  const bounds = lines.flatMap((line) => [line.low ?? line.mean, line.high ?? line.mean]);
  const ticks = niceTicks(Math.min(...bounds), Math.max(...bounds));
  const y = (score) => PLOT.bottom - ((score - ticks[0]) / (ticks.at(-1) - ticks[0])) * (PLOT.bottom - PLOT.top);
  const names = [...new Set(lines.map(seriesOf))];
  const colour = (index) => `series-${index % SERIES_COLOURS}`;

  const series = names.map((name, index) => {
    // Series stand a little apart, so that their intervals do not hide each other.
    const at = (line) => x(valueOf(line)) + (index - (names.length - 1) / 2) * Math.min(8, 40 / names.length);
    const members = lines.filter((line) => seriesOf(line) === name).sort((a, b) => at(a) - at(b));
    const tip = (line) => svg("title", {}, `${labelsOf(line).join(", ")}: ${decimal(line.mean)}`);
    return svg(
      "g",
      { class: colour(index) },
      isNumeric && svg("polyline", { points: members.map((line) => `${at(line)},${y(line.mean)}`).join(" ") }),
      members.map((line) => [
        line.low !== null && svg("line", { x1: at(line), x2: at(line), y1: y(line.low), y2: y(line.high) }),
        svg("circle", { cx: at(line), cy: y(line.mean), r: 4.5, class: leftOut(line) ? "partial" : "" }, tip(line)),
      ]),
    );
  });
  const labelLength = Math.max(2, Math.floor(80 / values.length) - 1);
  show(
    "chart",
    ticks.map((tick) => [
      svg("line", { class: "rule", x1: PLOT.left, x2: PLOT.right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: PLOT.left - 8, y: y(tick) + 4, "text-anchor": "end" }, String(tick)),
    ]),
    values.map((value) => svg("text", { x: x(value), y: PLOT.bottom + 18 }, clipped(value, labelLength))),
    svg("text", { x: (PLOT.left + PLOT.right) / 2, y: PLOT.bottom + 38 }, axes[view.axis]),
    series,
  );
  show(
    "legend",
    names.map((name, index) => name && html("span", { class: colour(index), title: name }, clipped(name, 40))),
  );
}
