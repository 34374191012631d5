// Mean scores with their intervals, against a setting, an input column or the cost.

const CHART_HEIGHT = 250;
const LETTER_WIDTH = 7.5;
const SERIES_COLOURS = 8;

const textWidth = (text) => text.length * LETTER_WIDTH;

const isAgainstCost = () => !isSingle && view.axis === report.varied.length;
const isCharted = (line) => line.mean !== null && (!isAgainstCost() || report.points[line.point].seconds);

// It is drawn at the size that it is shown, so that its text is as legible on a phone.
function renderChart() {
  const lines = (isSingle ? columnLines() : chosenTable().lines).filter(isCharted);
  if (!lines.length) return [show("chart"), show("legend")];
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
  const names = dots.flat().map((dot) => ({ x: dot.x, y: dot.y - 9, text: across.nameOf(dot.line) }));
  $("chart").setAttribute("height", CHART_HEIGHT);
  show(
    "chart",
    up.ticks.map(rule),
    labelsThatFit(ticks, "tick", width),
    svg("text", { x: width / 2, y: bottom + 38 }, clipped(across.title, width / LETTER_WIDTH)),
    dots.map((members, index) => drawSeries(members, index, across, (score) => y(up.place(score)))),
    labelsThatFit(names, "name", width),
  );
  show(
    "legend",
    series.map(([name], index) => name && html("span", { class: seriesClass(index) }, name)),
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

function drawSeries(dots, index, across, yOf) {
  const curve = dots.filter((dot) => across.isOnCurve?.(across.valueOf(dot.line)));
  const tip = (line) => `${isSingle ? line.value : report.points[line.point].label}: ${meanText(line)}`;
  return svg(
    "g",
    { class: seriesClass(index) },
    curve.length > 1 && svg("polyline", { points: curve.map(({ x, y }) => `${x},${y}`).join(" ") }),
    dots.map(({ line, x, y }) => [
      line.low !== null && svg("line", { x1: x, x2: x, y1: yOf(line.low), y2: yOf(line.high) }),
      svg(
        "circle",
        { cx: x, cy: y, r: 4.5, class: classes(leftOut(line) && "partial") },
        svg("title", {}, tip(line)),
      ),
    ]),
  );
}

// A label is moved to lie inside the chart, and left out if it would cover an earlier one.
function labelsThatFit(labels, kind, width) {
  const placed = [];
  for (const { x, y, text } of labels.filter((label) => label.text)) {
    const half = textWidth(text) / 2;
    const label = { x: Math.max(half, Math.min(width - half, x)), y, half, text };
    const covers = (other) =>
      Math.abs(other.x - label.x) < other.half + half + 4 && Math.abs(other.y - y) < 13;
    if (!placed.some(covers)) placed.push(label);
  }
  return placed.map(({ x, y, text }) => svg("text", { x, y, class: kind }, text));
}
