// Opening one sample, stepping from it to its neighbours, and closing it.

const SWIPE_PIXELS = 60;

// By the id of its button, each step's key and the place that it leads to, if there is one.
const STEPS = {
  "previous-point": { key: "ArrowLeft", from: (place) => acrossFrom(place, -1) },
  "next-point": { key: "ArrowRight", from: (place) => acrossFrom(place, 1) },
  "previous-sample": { key: "ArrowUp", from: (place) => downFrom(place, -1) },
  "next-sample": { key: "ArrowDown", from: (place) => downFrom(place, 1) },
};

function acrossFrom({ row, point, number }, step) {
  do point += step;
  while (row.cells[point] === null);
  return row.cells[point] && { row, point, number: Math.min(number, report.points[point].samples - 1) };
}

function downFrom({ row, point, number }, step) {
  const { samples } = report.points[point];
  if (number + step >= 0 && number + step < samples) return { row, point, number: number + step };
  let index = listed.indexOf(row);
  do index += step;
  while (listed[index]?.cells[point] === null);
  return listed[index] && { row: listed[index], point, number: step > 0 ? 0 : samples - 1 };
}

function takeStep(id) {
  const open = STEPS[id].from(view.open);
  if (open) go({ open }, "viewing");
}

function renderViewer() {
  const { row, point: index, number } = view.open;
  const [point, input] = [report.points[index], inputOf(row, row.cells[index])];
  const sample = input.samples[number];
  const score = scoreOf(sample, view.metric);
  show(
    "viewed",
    prose(sample?.prompt ?? input.prompt, "prompt"),
    !isSingle && pointName(point),
    point.samples > 1 && html("span", { class: "quiet" }, `sample ${number}`),
    score !== null && html("span", { class: "standing" }, `${metricNames[view.metric]} ${figure(score)}`),
  );
  renderStage(input, sample);
  renderDetails(input, point, sample);
  for (const [id, step] of Object.entries(STEPS)) $(id).ariaDisabled = !step.from(view.open);
  if (!$("viewer").open) $("viewer").showModal();
  for (const id of ["panes", "stage", "details"]) $(id).scrollTo(0, 0);
}

function closeViewer(lastSeen) {
  $("viewer").close();
  const tile = lastSeen && $(tileId(lastSeen));
  tile?.focus({ preventScroll: true });
  tile?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function connectViewer() {
  const close = () => view.open && go({ open: null });
  $("close").addEventListener("click", close);
  $("viewer").addEventListener("cancel", close);
  $("viewer").addEventListener("pointerdown", (event) => event.target === $("viewer") && close());
  for (const id in STEPS) $(id).addEventListener("click", () => takeStep(id));
  for (const id of ["previous-point", "next-point"]) $(id).hidden = isSingle;
  document.addEventListener("keydown", (event) => {
    const id = Object.keys(STEPS).find((name) => STEPS[name].key === event.key);
    if (!view.open || !id || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    takeStep(id);
  });
  connectSwipe();
}

function connectSwipe() {
  let start = null;
  $("stage").addEventListener(
    "touchstart",
    ({ touches }) => (start = touches.length === 1 ? touches[0] : null),
  );
  $("stage").addEventListener("touchend", ({ changedTouches: [end] }) => {
    if (!start || visualViewport.scale > 1) return; // A reader who has zoomed in is looking around.
    const [across, down] = [end.clientX - start.clientX, end.clientY - start.clientY];
    if (Math.abs(across) < Math.max(SWIPE_PIXELS, 2 * Math.abs(down))) return;
    takeStep(`${across < 0 ? "next" : "previous"}-${isSingle ? "sample" : "point"}`);
  });
}
