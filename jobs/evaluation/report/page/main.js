// Draws whatever a change of the view has made stale.

let listed = []; // The rows that the view selects, in its order.
let drawn = {}; // The view as it was last drawn.

function render() {
  const changed = (...names) =>
    names.some((name) => String(view[name]) !== String(drawn[name]) || !(name in drawn));
  const isNewList = changed("search", "status", "order", "groups");
  if (isNewList || changed("metric")) listed = selectRows();
  view.page = Math.max(0, Math.min(view.page, Math.ceil(listed.length / rowsPerPage) - 1));
  // The grid follows the viewer, so that closing that leaves the reader at the last sample seen.
  const openIndex = listed.indexOf(view.open?.row);
  if (openIndex >= 0) view.page = Math.floor(openIndex / rowsPerPage);

  renderControls();
  if (report.metrics.length && changed("metric", "axis", "groups")) {
    renderSummary();
    renderChart();
  }
  if (isNewList || changed("metric", "page")) {
    renderGrid(listed.slice(view.page * rowsPerPage, (view.page + 1) * rowsPerPage));
    measureBars();
    if ("page" in drawn) scrollToFirstRow();
  }
  if (view.open) renderViewer();
  else if ($("viewer").open || drawn.open) closeViewer(drawn.open);
  if (window.Highlight) highlightMatches();
  drawn = { ...view };
}

// Only upwards: a reader who is looking at the chart stays there.
function scrollToFirstRow() {
  scrollBy(0, Math.min(0, $("list").getBoundingClientRect().top));
}

// The style sheet keeps the grid's heading, and whatever has the focus, clear of the bars that stay in view.
function measureBars() {
  const sizes = {
    "--controls": $("controls").offsetHeight,
    "--head": $("grid").tHead.offsetHeight,
    "--inputs": $("grid").querySelector(".inputs")?.offsetWidth ?? 0,
    "--window": document.documentElement.clientWidth,
  };
  for (const [name, size] of Object.entries(sizes)) document.body.style.setProperty(name, `${size}px`);
}

function followAddress() {
  Object.assign(view, readAddress());
  render();
}

renderHeading();
connectControls();
connectViewer();
followAddress();
addEventListener("popstate", followAddress);
new ResizeObserver(measureBars).observe(document.documentElement);
new ResizeObserver(() => report.metrics.length && renderChart()).observe($("chart").parentNode);
// A browser takes a tile that lies under a bar to be in view.
$("grid").addEventListener("focusin", ({ target }) => {
  if (target.matches(":focus-visible")) target.scrollIntoView({ block: "nearest", inline: "nearest" });
});
