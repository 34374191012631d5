// Prompts down and points across. Only one page of rows is ever in the document.

const SAMPLES_PER_PAGE = 1200;
const PROMPT_LENGTH = 800;
const LAST_TURNS = 5;

const samplesPerRow = sum(report.points.map((point) => point.samples));
const rowsPerPage = Math.max(1, Math.min(100, Math.floor(SAMPLES_PER_PAGE / samplesPerRow)));
const columnsFor = (samples) => (samplesPerRow <= 12 ? Math.min(samples, 8) : Math.ceil(Math.sqrt(samples)));

const inputsKey = (sample) => (sample?.inputs ?? []).map((picture) => picture.full ?? picture.lost).join();

// The pictures that all of a row's samples were made from. Otherwise each cell shows its own.
function sharedInputs(row) {
  const [first, ...others] = samplesOf(row).filter(Boolean);
  return first?.inputs && others.every((other) => inputsKey(other) === inputsKey(first))
    ? first.inputs
    : null;
}

const widestInputs = (count) =>
  Math.min(
    3,
    report.rows.reduce((most, row) => Math.max(most, count(row)), 0),
  );
const takesPictures = report.points.some((point) => point.takes_pictures);
const inputColumns = takesPictures ? widestInputs((row) => sharedInputs(row)?.length ?? 0) : 0;
const ownInputColumns = takesPictures
  ? widestInputs((row) => (sharedInputs(row) ? 0 : (samplesOf(row).find(Boolean)?.inputs?.length ?? 0)))
  : 0;

function renderGrid(rows) {
  const head = html(
    "tr",
    {},
    html("th", { scope: "col" }, "Prompt"),
    inputColumns && html("th", { scope: "col", class: "inputs" }, "Input"),
    report.points.map(pointHeading),
  );
  show("grid", html("thead", {}, head), html("tbody", {}, rows.map(gridRow)));
  $("nothing").hidden = rows.length > 0;
}

function pointHeading(point, index) {
  const gaps = ["failed", "missing"]
    .filter((name) => point[name])
    .map((name) => `${count(point[name])} ${name}`);
  return html(
    "th",
    { scope: "col" },
    isSingle ? "Output" : pointName(point),
    !isSingle && standingOf(index),
    gaps.length && html("div", { class: "quiet bad" }, gaps.join(", ")),
  );
}

function gridRow(row) {
  const differs = (field) => cellsOf(row).some((cell) => field in cell);
  const own = { question: differs("prompt") || differs("turns"), reference: differs("reference") };
  const ids = distinct(cellsOf(row).map((cell) => cell.id ?? row.id)).join(", ");
  const group = (value, filter) => value && value !== report.absent && `${report.filters[filter]} ${value}`;
  const labels = present([`id ${ids}`, row.groups.map(group)]);
  const heading = html(
    "th",
    { scope: "row" },
    own.question ? html("div", { class: "quiet" }, "Each point has its own prompt.") : question(row),
    !own.reference && reference(row),
    prose(labels.map((label) => clipped(label, 80)).join(" · "), "quiet"),
  );
  const shared = sharedInputs(row);
  const first = { row, point: row.cells.findIndex(Boolean), number: 0 };
  const inputs =
    shared &&
    tileGroup(
      "pictures",
      inputColumns,
      shared.map((picture) => inputTile(picture, first)),
    );
  const cells = report.points.map((_, point) => gridCell(row, point, { ...own, inputs: !shared }));
  return html("tr", {}, heading, inputColumns && html("td", { class: "inputs" }, inputs), cells);
}

// `own` says what the row's points do not share, so that each cell must show it.
function gridCell(row, point, own) {
  const [cell, { draws }] = [row.cells[point], report.points[point]];
  const name = !isSingle && pointName(report.points[point]);
  const kind = classes(draws ? "draws" : "writes", columnsFor(report.points[point].samples) > 2 && "many");
  if (!cell)
    return html("td", { class: kind }, name, html("div", { class: "quiet absent" }, "Not in this run"));
  const groups = byInputs(cell.samples, own.inputs).map((numbers) => {
    const places = numbers.map((number) => ({ row, point, number }));
    const inputs = (own.inputs && cell.samples[numbers[0]]?.inputs) || [];
    return html(
      "div",
      { class: "outputs" },
      inputs.length &&
        tileGroup(
          "pictures",
          Math.min(3, inputs.length),
          inputs.map((p) => inputTile(p, places[0])),
        ),
      tileGroup(draws ? "pictures" : "texts", columnsFor(numbers.length), places.map(sampleTile)),
    );
  });
  const input = inputOf(row, cell);
  const asked = present([own.question && question(input), own.reference && reference(input)]);
  return html("td", { class: kind }, name, asked.length && html("div", { class: "asked" }, asked), groups);
}

// The samples' numbers, grouped by the pictures that they were made from.
function byInputs(samples, mayDiffer) {
  const key = (number) => (mayDiffer ? inputsKey(samples[number]) : "");
  return [...Map.groupBy(samples.keys(), key).values()];
}

function question({ prompt, turns }) {
  if (!turns) return prose(clipped(prompt, PROMPT_LENGTH), "prompt");
  const earlier = turns.length - LAST_TURNS;
  return [
    earlier > 0 && html("div", { class: "quiet" }, counted(earlier, "earlier turn")),
    turns.slice(-LAST_TURNS).map((turn) => turnBlock({ ...turn, text: clipped(turn.text, PROMPT_LENGTH) })),
  ];
}

const turnBlock = ({ role, text }) => html("div", { class: `turn ${role}` }, caption(role), prose(text));

function reference(input) {
  return input.reference && turnBlock({ role: "reference", text: clipped(input.reference, PROMPT_LENGTH) });
}
