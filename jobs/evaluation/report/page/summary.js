// The verdict and the table of means. Their figures and ranks are those of `jobs.score`.

const LEFT_OUT = ["failed", "missing", "unscored"];
const leftOut = (line) => sum(LEFT_OUT.map((name) => line[name]));

const orLast = (number) => number ?? Number.MAX_VALUE;
const byStanding = (a, b) => orLast(a.cohort) - orLast(b.cohort) || orLast(a.rank) - orLast(b.rank);

// Means are worked out for each column alone, so they follow the first filter that is set.
function chosenTable() {
  const filter = isSingle ? -1 : view.groups.findIndex((value) => value !== null);
  const [all, ...groups] = report.metrics[view.metric].tables;
  const value = groupValues[filter]?.[view.groups[filter]];
  return groups.find((table) => table.column === report.filters[filter] && table.value === value) ?? all;
}

// A single run is compared with itself, by the values of a column.
function columnLines() {
  const tables = report.metrics[view.metric].tables.filter((table) => table.column === axes[view.axis]);
  return tables.flatMap((table) => table.lines);
}

function renderSummary() {
  const [metric, table] = [report.metrics[view.metric], chosenTable()];
  const ranked = table.lines.toSorted(byStanding);
  const lines = isSingle ? [...ranked, ...columnLines()] : ranked;
  renderVerdict(metric, table);
  renderTable(lines);
  show(
    "summary-note",
    `${sentence(metric.description)}. ${metric.lower_is_better ? "Lower" : "Higher"} is better. `,
    metric.mean_over && `The groups of ${metric.mean_over} are averaged first. `,
    "Intervals are 95%, over prompts.",
    lines.some((line) => line.gap_mean !== null) && " Gaps are paired by prompt.",
    lines.some(leftOut) && " * Failed, missing and unscored samples are not in the mean.",
  );
}

function renderVerdict(metric, table) {
  const where = table.column !== null && `Where ${table.column} is ${clipped(visible(table.value), 80)}: `;
  show("verdict", where, verdictWords(metric, table));
}

function verdictWords({ name, mean_over }, { verdict, lines }) {
  if (!lines.some((line) => line.scored)) return `No sample has a score for ${name}.`;
  if (!isSingle) return withPointNames(verdict.join(" "));
  return [
    `The mean of ${name} is `,
    html("b", {}, meanText(lines[0])),
    `, over ${counted(lines[0].prompts, "prompt")}`,
    mean_over ? `, with each ${mean_over} weighed equally.` : ".",
  ];
}

// A point's whole label may be a long path or a template.
function withPointNames(text) {
  const points = new Map(report.points.map((point) => [point.label, point]));
  const pattern = anyOf([...points.keys()].sort((a, b) => b.length - a.length));
  const name = (point) => report.varied.map((key, index) => `${key}=${point.short[index]}`).join(" ");
  const parts = text.split(new RegExp(`(${pattern})`));
  return parts.map((part, index) => (index % 2 ? html("b", { title: part }, name(points.get(part))) : part));
}

function renderTable(lines) {
  const columns = COLUMNS.filter((column) => lines.some((line) => column.cell(line, lines)));
  const names = isSingle ? [axes[view.axis] ?? ""] : report.varied;
  const groupLabels = shortLabels(lines.map((line) => line.value ?? "all rows"));
  // A phone has no room for the table's head, and shows each cell's `data-name` beside it.
  const row = (line, index) => {
    const point = report.points[line.point];
    const [labels, title] = isSingle ? [[groupLabels[index]], line.value ?? ""] : [point.short, point.label];
    const beginsCohort = index > 0 && line.cohort !== lines[index - 1].cohort;
    return html(
      "tr",
      { class: classes(isWinner(line, lines) && "best", beginsCohort && "apart") },
      labels.map((text, place) => html("th", { scope: "row", "data-name": names[place], title }, text)),
      columns.map(({ name, cell, kind }) =>
        html("td", { class: kind, "data-name": name }, cell(line, lines)),
      ),
    );
  };
  const head = [
    names.map((name) => html("th", { scope: "col" }, name)),
    columns.map(({ name }) => html("th", { scope: "col", class: "number" }, name)),
  ];
  show("summary", html("thead", {}, html("tr", {}, head)), html("tbody", {}, lines.map(row)));
}

const rivalsOf = (line, lines) => lines.filter((other) => other !== line && other.cohort === line.cohort);
const isWinner = (line, lines) => line.best && !rivalsOf(line, lines).every((other) => other.best);

function rankBadge(line, lines) {
  if (!isWinner(line, lines)) return line.best && "tied";
  return html(
    "span",
    { class: "badge" },
    rivalsOf(line, lines).some((other) => other.best) ? "tied best" : "best",
  );
}

function estimate(mean, low, high) {
  return html(
    "span",
    { class: "estimate" },
    mean,
    low && [" ", html("span", { class: "quiet" }, `[${low}, ${high}]`)],
  );
}

function gapCell(line, lines) {
  if (line.rank === null) return !isSingle && html("span", { class: "quiet" }, "not ranked");
  if (line.best) return rankBadge(line, lines);
  const { gap_mean, gap_low, gap_high } = line.written;
  const [kind, words] = line.told_apart ? ["told", "worse"] : ["told close", "not told apart"];
  return [estimate(gap_mean, gap_low, gap_high), " ", html("span", { class: kind }, words)];
}

function sharedCell({ rank, prompts, shared_prompts, written }) {
  return rank && shared_prompts < prompts && `${written.shared_mean} on ${count(shared_prompts)}`;
}

function shortfall(line) {
  const kinds = [...LEFT_OUT, "blank"].filter((name) => line[name]);
  return kinds.map((name) => `${count(line[name])}\u00a0${name}`).join(", ");
}

const costCell = ({ seconds }) => seconds && figure(seconds);
const meanText = (line) => (line.mean === null ? "–" : line.written.mean + (leftOut(line) ? "*" : ""));

// A column is left out if it would be empty.
const COLUMNS = [
  {
    name: "mean",
    cell: (line) => estimate(html("b", {}, meanText(line)), line.written.low, line.written.high),
  },
  { name: "against the best", cell: gapCell },
  { name: "on shared prompts", cell: sharedCell },
  { name: "prompts", kind: "minor", cell: (line) => count(line.prompts) },
  { name: "samples", kind: "bad", cell: shortfall },
  {
    name: "device‑s a sample",
    kind: "minor",
    cell: (line) => hasCosts && costCell(report.points[line.point]),
  },
];

// Of the most prompts that any point has a score for. A single run's groups need not be of one size.
const coverage = (line, lines) =>
  isSingle ? 1 : line.prompts / Math.max(...lines.map((each) => each.prompts));
const meanAmong = (line, lines) =>
  meanText(line) + (coverage(line, lines) < 1 ? ` on ${counted(line.prompts, "prompt")}` : "");

// For a column's heading in the grid.
function standingOf(point) {
  const lines = report.metrics.length ? chosenTable().lines : [];
  const line = lines.find((each) => each.point === point && each.mean !== null);
  if (!line) return null;
  const badge = isWinner(line, lines) && [" ", rankBadge(line, lines)];
  return html("div", { class: "standing" }, `${metricNames[view.metric]} ${meanAmong(line, lines)}`, badge);
}
