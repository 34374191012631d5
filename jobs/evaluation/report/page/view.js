// What the reader has chosen, and its form in the address. A name that this report lacks is ignored.

const variety = report.varied.map(
  (_, setting) => distinct(report.points.map((p) => p.values[setting])).length,
);
const mainSetting = variety.indexOf(Math.max(...variety));

// A single run has no swept setting, so it is charted against a column of its input.
const COST = "device-seconds";
const hasCosts = !isSingle && report.points.some((point) => point.seconds);
const axes = isSingle ? report.filters : [...report.varied, ...(hasCosts ? [COST] : [])];

const view = {}; // As `readAddress` gives it. Only `go` and the browser's history change it.

const pointLabels = report.points.map((point) => point.label);
const metricNames = report.metrics.map((metric) => metric.name);
const firstScored = report.metrics.findIndex(({ tables: [all] }) => all.lines.some((line) => line.scored));

function readAddress(hash = location.hash) {
  const given = new URLSearchParams(hash.slice(1));
  const placeOf = (name, choices, otherwise) =>
    choices.includes(given.get(name)) ? choices.indexOf(given.get(name)) : otherwise;
  const whole = (name) => (/^\d{1,9}$/.test(given.get(name)) ? Number(given.get(name)) : null);
  const offered = (id) =>
    [...$(id).options].some((each) => each.value === given.get(id)) ? given.get(id) : "";
  const point = placeOf("point", pointLabels, isSingle ? 0 : null);
  // It is the run's own row, which keeps its number when the report is made again with other runs.
  const [index, number] = [whole("row"), whole("sample") ?? 0];
  const row = report.rows.find((each) => each.cells[point]?.row === index);
  return {
    search: given.get("search") ?? "",
    status: offered("status"),
    order: offered("order"),
    groups: report.filters.map((column, filter) => placeOf(`where.${column}`, groupValues[filter], null)),
    metric: placeOf("score", metricNames, Math.max(0, firstScored)),
    axis: placeOf("against", axes, Math.max(0, mainSetting)),
    page: Math.max(0, whole("page") - 1),
    open: row && number < report.points[point].samples ? { row, point, number } : null,
  };
}

function address() {
  const usual = readAddress("");
  const given = new URLSearchParams();
  for (const name of ["search", "status", "order"]) if (view[name]) given.set(name, view[name]);
  view.groups.forEach((value, filter) => {
    if (value !== null) given.set(`where.${report.filters[filter]}`, groupValues[filter][value]);
  });
  if (view.metric !== usual.metric) given.set("score", metricNames[view.metric]);
  if (view.axis !== usual.axis) given.set("against", axes[view.axis]);
  if (view.page) given.set("page", view.page + 1);
  if (view.open) {
    const { row, point, number } = view.open;
    given.set("row", row.cells[point].row);
    if (!isSingle) given.set("point", pointLabels[point]);
    given.set("sample", number);
  }
  return `#${given}`;
}

// Changes in a row of one `gesture`, such as typing, are one step for the Back button.
function go(changes, gesture = null) {
  Object.assign(view, changes);
  render();
  const continues = gesture && history.state === gesture;
  history[continues ? "replaceState" : "pushState"](gesture, "", address());
}
