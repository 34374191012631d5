// Prompts down and points across. Only one page of rows is ever in the document.
"use strict";

const SAMPLES_PER_PAGE = 1200;
const samplesPerRow = report.points.reduce((sum, point) => sum + point.samples, 0);
const rowsPerPage = Math.max(1, Math.min(100, Math.floor(SAMPLES_PER_PAGE / samplesPerRow)));

const samplesOf = (row) => row.cells.flatMap((cell) => cell ?? []);
const average = (numbers) => numbers.reduce((sum, number) => sum + number, 0) / numbers.length;

const STATUS_TESTS = {
  failed: (sample) => sample?.error,
  missing: (sample) => !sample,
  warned: (sample) => sample?.warnings || sample?.cut,
  unscored: (sample) => sample && !sample.error && scoreOf(sample) === null,
};

const RANKS = {
  lowest: average,
  highest: (means) => -average(means),
  spread: (means) => Math.min(...means) - Math.max(...means),
};

function searchText(row) {
  const written = (s) => (s ? [s.prompt, s.think, s.recaption, s.text, s.error, s.warnings, s.seed] : []);
  row.searchText ??= [row.id, row.prompt, ...row.groups, ...samplesOf(row).flatMap(written)].join("\n").toLowerCase();
  return row.searchText;
}

function ranked(rows, rank) {
  const key = (row) => {
    const scores = row.cells.map((cell) => (cell ?? []).map(scoreOf).filter((score) => score !== null));
    const means = scores.filter((each) => each.length).map(average);
    return means.length ? rank(means) : Number.MAX_VALUE;
  };
  const pairs = rows.map((row) => [key(row), row]);
  return pairs.sort((a, b) => a[0] - b[0]).map((pair) => pair[1]);
}

function selectRows() {
  const phrase = $("search").value.trim().toLowerCase();
  const [test, rank] = [STATUS_TESTS[$("status").value], RANKS[$("order").value]];
  const rows = report.rows.filter(
    (row) =>
      view.groups.every((value, filter) => value === null || row.groups[filter] === value) &&
      (!test || samplesOf(row).some(test)) &&
      (!phrase || searchText(row).includes(phrase)),
  );
  view.rows = rank ? ranked(rows, rank) : rows;
  view.page = 0;
  renderGrid();
}

function renderGrid() {
  const first = view.page * rowsPerPage;
  const rows = view.rows.slice(first, first + rowsPerPage);
  const head = html("tr", {}, html("th", {}, "Prompt"), report.points.map(pointHeading));
  show("grid", html("thead", {}, head), html("tbody", {}, rows.map(gridRow)));
  const total = counted(view.rows.length, "prompt");
  show("count", rows.length < view.rows.length ? `${count(first + 1)}–${count(first + rows.length)} of ${total}` : total);
  $("previous").disabled = view.page === 0;
  $("next").disabled = first + rows.length >= view.rows.length;
}

function pointHeading(point, index) {
  const settings = report.varied.map((key, place) =>
    html("div", {}, html("span", { class: "quiet" }, `${key} `), clipped(point.values[place], 60)),
  );
  const gaps = ["failed", "missing"].filter((name) => point[name]).map((name) => `${count(point[name])} ${name}`);
  return html(
    "th",
    { scope: "col", title: point.label, class: overall(index)?.best ? "best" : "" },
    settings.length ? settings : point.label,
    gaps.length && html("div", { class: "bad" }, gaps.join(", ")),
  );
}

function gridRow(row) {
  const inputs = samplesOf(row).find((sample) => sample?.inputs?.length)?.inputs ?? [];
  const heading = html(
    "th",
    { scope: "row" },
    html("div", { class: "prompt", dir: "auto" }, clipped(row.prompt, 600)),
    html("div", { class: "quiet" }, [row.id, ...row.groups.filter((text) => text !== "(none)")].map((text) => clipped(text, 60)).join(" · ")),
    inputs.map((picture) => pictureLink(picture, picture.thumbnail, "An input image")),
  );
  const cells = row.cells.map((cell, point) => {
    const { draws, samples } = report.points[point];
    const tiles = html("div", { class: draws ? "pictures" : "texts" }, cell?.map((_, number) => tile(row, point, number)));
    tiles.style.setProperty("--columns", columnsFor(samples));
    return html("td", {}, tiles);
  });
  return html("tr", {}, heading, cells);
}

const columnsFor = (samples) => (samplesPerRow <= 8 ? samples : Math.ceil(Math.sqrt(samples)));

function tile(row, point, number) {
  const sample = row.cells[point][number];
  const score = scoreOf(sample);
  const kind = !sample ? "missing" : sample.error ? "failed" : sample.image ? "image" : "text";
  const text = sample?.error ?? sample?.text ?? sample?.recaption ?? sample?.think ?? kind;
  return html(
    "button",
    { class: `tile ${kind}`, click: () => openViewer(row, point, number) },
    kind === "image"
      ? html("img", { loading: "lazy", src: sample.image.thumbnail, alt: clipped(row.prompt, 100) })
      : html("span", { class: "words", dir: "auto" }, clipped(text, 600) || "(empty)"),
    score !== null && html("span", { class: "score" }, score.toFixed(2)),
    STATUS_TESTS.warned(sample) && html("span", { class: "flag", title: sample.warnings?.join("\n") ?? "cut" }, "!"),
  );
}
