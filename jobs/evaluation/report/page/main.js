// Fills in the heading, and connects the controls.
"use strict";

function renderHeading() {
  const total = (name) => report.points.reduce((sum, point) => sum + point[name], 0);
  const distinct = (read) => clipped([...new Set(report.points.map(read))].join(", "), 120);
  const facts = [
    distinct((point) => point.settings.modality),
    distinct((point) => point.model),
    report.points.length > 1 && counted(report.points.length, "point"),
    `${count(total("done"))} of ${counted(total("wanted"), "sample")} done`,
  ];
  const gaps = ["failed", "missing"].filter(total).map((name) => ` · ${count(total(name))} ${name}`);
  document.title = `${report.title} · genbatch`;
  show("title", report.title);
  show("totals", facts.filter(Boolean).join(" · "), html("span", { class: "bad" }, gaps));
  show("notes", report.notes.map((note) => html("li", {}, note)));
}

function groupFilter(column, filter) {
  const values = [...new Set(report.rows.map((row) => row.groups[filter]))];
  values.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const change = (event) => {
    view.groups[filter] = values[event.target.value] ?? null;
    renderScores();
    selectRows();
  };
  const all = html("option", { value: "all" }, `Any ${column}`);
  return html("select", { "aria-label": column, change }, all, options(values.map((value) => clipped(value, 60))));
}

function connectScores() {
  $("scores").hidden = !report.metrics.length;
  if (!report.metrics.length) return document.querySelectorAll(".needs-scores").forEach((node) => (node.hidden = true));
  const variety = report.varied.map((_, index) => new Set(report.points.map((point) => point.values[index])).size);
  view.axis = Math.max(0, variety.indexOf(Math.max(...variety)));
  show("metric", options(report.metrics.map((metric) => metric.name)));
  show("axis", options(axes));
  $("axis").value = view.axis;
  for (const id of ["axis-label", "chart"]) $(id).toggleAttribute("hidden", !axes.length);
  for (const name of ["metric", "axis"]) {
    $(name).addEventListener("change", () => {
      view[name] = Number($(name).value);
      renderScores();
      selectRows();
    });
  }
}

function connectSize() {
  const resize = () => $("grid").style.setProperty("--tile", `${$("size").value}px`);
  const columns = report.points.reduce((sum, point) => sum + columnsFor(point.samples), 0);
  const room = innerWidth - 330 - 17 * report.points.length;
  $("size").value = Math.max(72, Math.min(208, Math.floor((room / columns - 4) / 8) * 8));
  $("grid").style.setProperty("--text", `${Math.max(260, Math.min(900, room / report.points.length))}px`);
  $("size-label").hidden = !report.points.some((point) => point.draws);
  $("size").addEventListener("input", resize);
  resize();
}

function turnPage(step) {
  view.page += step;
  renderGrid();
  document.querySelector("main").scrollIntoView();
}

renderHeading();
connectScores();
connectSize();
show("filters", report.filters.map(groupFilter));
for (const id of ["search", "status", "order"]) $(id).addEventListener("input", selectRows);
$("previous").addEventListener("click", () => turnPage(-1));
$("next").addEventListener("click", () => turnPage(1));
$("close").addEventListener("click", () => $("viewer").close());
$("viewer").addEventListener("click", (event) => event.target === $("viewer") && $("viewer").close());
document.addEventListener("keydown", (event) => $("viewer").open && stepViewer(event));
// The grid's heading sticks just below the controls, however many lines they take.
new ResizeObserver(() => document.body.style.setProperty("--controls", `${$("controls").offsetHeight}px`)).observe(
  $("controls"),
);
renderScores();
selectRows();
