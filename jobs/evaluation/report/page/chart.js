// Mean scores with their intervals, against a setting, an input column or the cost.

const CHART_HEIGHT = 250;
const LETTER_WIDTH = 7.5;
const SERIES_COLOURS = 8;
const LEAST_COVERAGE = 0.5; // A short trial's mean is over other prompts, so no curve passes through it.
const NAME_OFFSETS = [-9, 17]; // Above a dot, or else below it.

const textWidth = (text) => text.length * LETTER_WIDTH;

const isAgainstCost = () => !isSingle && view.axis === report.varied.length;
const isCharted = (line) => line.mean !== null && (!isAgainstCost() || report.points[line.point].seconds);

// It is drawn at the size that it is shown, so that its text is as legible on a phone.
function renderChart() {
  const lines = (isSingle ? columnLines() : chosenTable().lines).filter(isCharted);
  if (!lines.length) {
    $("chart").setAttribute("height", 40);
    show("chart", svg("text", { x: "50%", y: 28 }, "Nothing to chart"));
    return show("legend");
  }
  const across = horizontalAxis(lines);
  const up = quantityScale(lines.flatMap((line) => [line.low ?? line.mean, line.high ?? line.mean]));
  const width = $("chart").clientWidth;
  const left = Math.max(...up.ticks.map((tick) => textWidth(tick.label))) + 10;
  const [right, top, bottom] = [width - 16, 20, CHART_HEIGHT - 44];
  const [x, y] = [(share) => left + share * (right - left), (share) => bottom - share * (bottom - top)];

  const series = [...Map.groupBy(lines, across.seriesOf)];
  const dots = series.map(([, members], index) => {
    // Series stand a little apart, so that their intervals do not hide each other.
    const offset = across.isCost ? 0 : (index - (series.length - 1) / 2) * Math.min(7, 28 / series.length);
    const dot = (line) => ({
      line,
      x: x(across.place(across.valueOf(line))) + offset,
      y: y(up.place(line.mean)),
      isPartial: leftOut(line) > 0 || coverage(line, lines) < 1,
      isOnCurve: across.isOnCurve?.(across.valueOf(line)) && coverage(line, lines) >= LEAST_COVERAGE,
      tip: `${isSingle ? line.value : pointLabels[line.point]}: ${meanAmong(line, lines)}`,
    });
    return members.map(dot).sort((a, b) => a.x - b.x);
  });
  const rule = ({ at, label }) => [
    svg("line", { class: "rule", x1: left, x2: right, y1: y(at), y2: y(at) }),
    svg("text", { class: "score-tick", x: left - 8, y: y(at) + 4 }, label),
  ];
  const room = (right - left) / Math.min(across.ticks.length, 4) / LETTER_WIDTH;
  const ticks = across.ticks.map(({ at, label }) => ({
    x: x(at),
    y: bottom + 18,
    text: clipped(label, room),
  }));
  const bestFirst = dots.flat().sort((a, b) => byStanding(a.line, b.line));
  const names = bestFirst.map(({ x, y, line }) => ({ x, y, text: across.nameOf(line) }));
  $("chart").setAttribute("height", CHART_HEIGHT);
  show(
    "chart",
    up.ticks.map(rule),
    labelsThatFit(ticks, "tick", width),
    svg("text", { x: width / 2, y: bottom + 38 }, clipped(across.title, width / LETTER_WIDTH)),
    labelsThatFit(names, "name", width, NAME_OFFSETS),
    dots.map((members, index) => drawSeries(members, index, (score) => y(up.place(score)))),
  );
  show(
    "legend",
    series.map(([name], index) => name && html("span", { class: seriesClass(index) }, name)),
    bestFirst.some((dot) => dot.isPartial) && html("span", { class: "partial" }, "on fewer samples"),
  );
}

function horizontalAxis(lines) {
  const isCost = isAgainstCost();
  const setting = isCost ? mainSetting : view.axis;
  const pointOf = (line) => report.points[line.point];
  const seriesOf = (line) =>
    report.varied
      .flatMap((key, index) => (index === setting ? [] : `${key}=${pointOf(line).short[index]}`))
      .join(" ");
  if (isCost) {
    const valueOf = (line) => pointOf(line).seconds;
    const devices = report.devices.join(", ");
    const title = `${COST} a sample${devices && `, on ${devices}`}`;
    const nameOf = (line) => pointOf(line).short[setting];
    return { ...quantityScale([0, ...lines.map(valueOf)]), isCost, valueOf, seriesOf, nameOf, title };
  }
  const valueOf = (line) => (isSingle ? line.value : pointOf(line).values[setting]);
  const scale = settingScale(distinct(lines.map(valueOf)));
  const title = present([axes[view.axis], scale.note]).join(": ");
  return { ...scale, isCost, valueOf, seriesOf, nameOf: () => "", title };
}

const seriesClass = (index) =>
  classes(`series-${index % SERIES_COLOURS}`, index >= SERIES_COLOURS && "dashed");

function drawSeries(dots, index, yOf) {
  const curve = dots.filter((dot) => dot.isOnCurve);
  return svg(
    "g",
    { class: seriesClass(index) },
    curve.length > 1 && svg("polyline", { points: curve.map(({ x, y }) => `${x},${y}`).join(" ") }),
    dots.map(({ line, x, y, isPartial, tip }) => [
      line.low !== null && svg("line", { x1: x, x2: x, y1: yOf(line.low), y2: yOf(line.high) }),
      svg("circle", { cx: x, cy: y, r: 4.5, class: isPartial && "partial" }, svg("title", {}, tip)),
    ]),
  );
}

// A label is moved to lie inside the chart, and left out if at each offset it would cover an earlier one.
function labelsThatFit(labels, kind, width, offsets = [0]) {
  const placed = [];
  const overlap = (a, b) => Math.abs(a.x - b.x) < a.half + b.half + 4 && Math.abs(a.y - b.y) < 13;
  for (const { x, y, text } of labels.filter((label) => label.text)) {
    const half = textWidth(text) / 2;
    const inside = Math.max(half, Math.min(width - half, x));
    const choices = offsets.map((offset) => ({ x: inside, y: y + offset, half, text }));
    const free = choices.find((label) => !placed.some((other) => overlap(label, other)));
    if (free) placed.push(free);
  }
  return placed.map(({ x, y, text }) => svg("text", { x, y, class: kind }, text));
}
