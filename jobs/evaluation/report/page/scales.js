// Where the chart's values lie along an axis, from 0 to 1, and where its ticks go.

const NUMBER = /(\d+(?:\.\d+)?)/;
const LOG_FROM = 100; // Learning rates and costs that span this factor are charted by their logarithm.

function niceTicks(low, high) {
  if (low === high) [low, high] = [low - (Math.abs(low) || 1) / 2, high + (Math.abs(high) || 1) / 2];
  const rough = (high - low) / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size >= rough);
  const first = Math.floor(low / step + 1e-9);
  const length = Math.ceil(high / step - 1e-9) - first + 1;
  return Array.from({ length }, (_, index) => Number(((first + index) * step).toPrecision(12)));
}

function between(low, high, warp = (number) => number) {
  return (number) => (low === high ? 0.5 : (warp(number) - warp(low)) / (warp(high) - warp(low)));
}

function quantityScale(numbers) {
  const ticks = niceTicks(Math.min(...numbers), Math.max(...numbers));
  const place = between(ticks[0], ticks.at(-1));
  const label = (tick) => tick.toLocaleString("en", { maximumSignificantDigits: 12 });
  return { place, ticks: ticks.map((tick) => ({ at: place(tick), label: label(tick) })) };
}

// The number in each value that has one: `7.5`, or the 200 of `train/checkpoint-200/unet` among its like.
function numbersIn(values) {
  const plain = values.filter((value) => value.trim() && Number.isFinite(Number(value)));
  if (plain.length > 1) return { numbers: new Map(plain.map((value) => [value, value])) };
  const shapes = Map.groupBy(values, (value) =>
    value
      .split(NUMBER)
      .filter((_, index) => index % 2 === 0)
      .join("\0"),
  );
  const alike = [...shapes.values()].reduce((most, some) => (some.length > most.length ? some : most));
  const parts = alike.map((value) => value.split(NUMBER));
  const variety = parts[0].map((_, index) => distinct(parts.map((each) => each[index])).length);
  // Of `epoch=3-step=400` the step counts, since it alone differs in all of them.
  const step = variety.lastIndexOf(alike.length);
  if (alike.length < 2 || step < 0) return { numbers: new Map() };
  const pattern = `${parts[0][step - 1].split(/[\s/]/).at(-1)}N`;
  return { numbers: new Map(alike.map((value, index) => [value, parts[index][step]])), pattern };
}

// Numbers lie to scale. Other values, such as `final` after the checkpoints, follow at equal steps.
function settingScale(values) {
  const { numbers, pattern } = numbersIn(values);
  const others = values.filter((value) => !numbers.has(value));
  const sizes = [...numbers.values()].map(Number);
  const [low, high] = [Math.min(...sizes), Math.max(...sizes)];
  const isLog = !pattern && low > 0 && high / low >= LOG_FROM;
  const share = between(low, high, isLog ? Math.log : undefined);
  const step = 1 / Math.min(values.length, others.length + 7);
  const span = 1 - others.length * step;
  const place = (value) =>
    numbers.has(value)
      ? step / 4 + share(Number(numbers.get(value))) * (span - step / 2)
      : span + (others.indexOf(value) + 0.5) * step;
  const labels = shortLabels(values);
  return {
    place,
    ticks: values.map((value, index) => ({ at: place(value), label: numbers.get(value) ?? labels[index] })),
    isOnCurve: (value) => numbers.has(value),
    note: isLog ? "log scale" : pattern,
  };
}
