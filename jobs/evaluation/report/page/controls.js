// The controls change the view, and always show the view that is applied.

const PROMPT_ROOM = 320; // Of the prompts' column and the page's margins.
const CELL_PADDING = 16;
const TILE = { least: 64, most: 240, scrolling: 128 };

function connectControls() {
  const offered = {
    scores: report.metrics.length > 0,
    spread: report.metrics.length > 0 && samplesPerRow > 1,
    unshared: !report.rows.every(STATUS_TESTS.shared),
    pictures: takesPictures || report.points.some((point) => point.draws),
    axes: axes.length > 0,
  };
  for (const node of document.querySelectorAll("[data-needs]")) {
    if (offered[node.dataset.needs]) continue;
    if (node.matches("option")) node.remove();
    else node.hidden = true;
  }
  show("metric", numberedOptions(metricNames));
  show("axis", numberedOptions(axes));
  show("filters", report.filters.map(groupFilter));

  $("search").addEventListener("input", () => go({ search: $("search").value, page: 0 }, "typing"));
  for (const id of ["status", "order"]) {
    $(id).addEventListener("change", () => go({ [id]: $(id).value, page: 0 }));
  }
  for (const id of ["metric", "axis"]) {
    $(id).addEventListener("change", () => go({ [id]: Number($(id).value) }));
  }
  $("clear").addEventListener("click", () =>
    go({ search: "", status: "", groups: view.groups.map(() => null) }),
  );
  for (const button of document.querySelectorAll("[data-turn]")) {
    button.addEventListener("click", () => go({ page: view.page + Number(button.dataset.turn) }));
  }
  $("to-samples").addEventListener("click", () => $("list").scrollIntoView());
  connectSize();
}

function groupFilter(column, filter) {
  const change = ({ target }) =>
    go({ groups: view.groups.with(filter, target.value ? Number(target.value) : null), page: 0 });
  const named = (value) => `${clipped(column, WORD_LENGTH)}: ${value}`;
  const choices = numberedOptions(shortLabels(groupValues[filter]).map(named));
  return html(
    "select",
    { "aria-label": column, change },
    html("option", { value: "" }, `Any ${column}`),
    choices,
  );
}

// At first the pictures are as large as lets every point fit the window, if that leaves them legible.
function connectSize() {
  const resize = () => $("grid").style.setProperty("--tile", `${$("size").value}px`);
  const columns =
    inputColumns + sum(report.points.map((p) => ownInputColumns + (p.draws ? columnsFor(p.samples) : 2)));
  const room = innerWidth - PROMPT_ROOM - CELL_PADDING * (report.points.length + Math.sign(inputColumns));
  const fitting = Math.floor((room / columns - 4) / 4) * 4;
  $("size").value = fitting < TILE.least ? TILE.scrolling : Math.min(TILE.most, fitting);
  $("size").addEventListener("input", resize);
  $("grid").style.setProperty("--shape", usualShape());
  resize();
}

// Tiles take the shape of the first pictures, so that wide ones waste no room.
function usualShape() {
  const first = report.rows
    .slice(0, rowsPerPage)
    .flatMap(samplesOf)
    .filter((sample) => sample?.image);
  const shapes = distinct(first.map((sample) => sample.width / sample.height));
  return shapes.length === 1 ? Math.max(0.5, Math.min(2, shapes[0])) : 1;
}

function renderControls() {
  // A word that is still being composed, as in Chinese, must be left alone.
  if ($("search").value !== view.search) $("search").value = view.search;
  for (const id of ["status", "order", "metric", "axis"]) $(id).value = view[id];
  view.groups.forEach((value, filter) => ($("filters").children[filter].value = value ?? ""));
  const [first, end] = [view.page * rowsPerPage, Math.min(listed.length, (view.page + 1) * rowsPerPage)];
  const isPaged = listed.length > rowsPerPage;
  const range = isPaged ? `${count(first + 1)}–${count(end)} of ` : "";
  for (const id of ["count", "count-below"]) show(id, range, counted(listed.length, "prompt"));
  for (const button of document.querySelectorAll("[data-turn]")) {
    button.hidden = !isPaged;
    button.disabled = button.dataset.turn < 0 ? first === 0 : end === listed.length;
  }
  $("pager-below").hidden = !isPaged;
}
