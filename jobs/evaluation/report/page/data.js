// The report's data. A row has a cell for each point, or null where the point lacks that row.
// A cell has its samples, each null until it is generated, and whatever of its input differs from the row's.

const report = JSON.parse($("data").textContent);
const isSingle = report.points.length === 1;

report.rows.forEach((row, place) => (row.place = place));
report.points.forEach((point) => (point.short = []));
report.varied.forEach((_, setting) => {
  const labels = shortLabels(report.points.map((point) => point.values[setting]));
  report.points.forEach((point, index) => point.short.push(labels[index]));
});

const groupValues = report.filters.map((_, filter) =>
  distinct(report.rows.map((row) => row.groups[filter])).sort(
    new Intl.Collator("en", { numeric: true }).compare,
  ),
);

const cellsOf = (row) => row.cells.filter(Boolean);
const samplesOf = (row) => cellsOf(row).flatMap((cell) => cell.samples);
const inputOf = (row, cell) => ({ ...row, ...cell });
const warningsOf = (sample) => [
  ...(sample?.warnings ?? []),
  ...(sample?.cut ? ["cut at the token limit"] : []),
];
const answerOf = (sample) => present([sample.text ?? sample.recaption, sample.tool_calls]).join("\n");

// A stored score is a number, the scorer's error, or null.
function scoreOf(sample, metric) {
  const score = sample?.scores?.[metric];
  return typeof score === "number" ? score : null;
}

function pointName(point) {
  const setting = (key, index) =>
    html("span", { class: "setting" }, html("span", { class: "quiet" }, `${key} `), point.short[index]);
  return html(
    "span",
    { class: "point", title: point.label },
    isSingle ? point.label : report.varied.map(setting),
  );
}
