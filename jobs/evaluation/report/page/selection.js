// Which rows are listed, and in what order.

const average = (numbers) => sum(numbers) / numbers.length;

function spread(numbers) {
  const mean = average(numbers);
  return Math.sqrt(average(numbers.map((number) => (number - mean) ** 2)));
}

const someSample = (test) => (row) => samplesOf(row).some(test);

const STATUS_TESTS = {
  failed: someSample((sample) => sample?.error),
  missing: someSample((sample) => !sample),
  warned: someSample((sample) => warningsOf(sample).length),
  unscored: someSample((sample) => sample && !sample.error && scoreOf(sample, view.metric) === null),
  shared: (row) => row.cells.every(Boolean),
};

// From each point's scores of a row. The lowest rank comes first.
const RANKS = {
  lowest: (scores) => average(scores.map(average)),
  highest: (scores) => -average(scores.map(average)),
  // The range would be the same for every row if one point always failed and another always passed.
  spread: (scores) => -spread(isSingle ? scores[0] : scores.map(average)),
};

const SEED_TERM = /^seed=\d+$/;

// Words, and phrases in double quotes.
function searchTerms() {
  const matches = view.search.toLowerCase().matchAll(/"([^"]+)"|[^\s"]+/g);
  return [...matches].map(([whole, phrase]) => phrase ?? whole);
}

function searchText(row) {
  const asked = (input) => [input.id, input.prompt, input.reference, input.turns?.map((turn) => turn.text)];
  const written = (s) => s && [s.prompt, s.think, s.recaption, s.text, s.tool_calls, s.error, warningsOf(s)];
  row.searchText ??= present([row.groups, [row, ...cellsOf(row)].map(asked), samplesOf(row).map(written)])
    .join("\n")
    .toLowerCase();
  return row.searchText;
}

function searchTest(term) {
  const inText = (row) => searchText(row).includes(term);
  const asSeed = someSample((sample) => `seed=${sample?.seed}` === term);
  return SEED_TERM.test(term) ? (row) => inText(row) || asSeed(row) : inText;
}

function ranked(rows, rank) {
  const key = (row) => {
    const scores = cellsOf(row)
      .map((cell) =>
        cell.samples.map((sample) => scoreOf(sample, view.metric)).filter((score) => score !== null),
      )
      .filter((each) => each.length);
    return scores.length ? rank(scores) : Number.MAX_VALUE;
  };
  const pairs = rows.map((row) => [key(row), row]);
  return pairs.sort((a, b) => a[0] - b[0]).map((pair) => pair[1]);
}

function selectRows() {
  const inGroup = (value, filter) =>
    value !== null && ((row) => row.groups[filter] === groupValues[filter][value]);
  const tests = present([view.groups.map(inGroup), STATUS_TESTS[view.status], searchTerms().map(searchTest)]);
  const rows = report.rows.filter((row) => tests.every((test) => test(row)));
  return view.order ? ranked(rows, RANKS[view.order]) : rows;
}

// The browser paints these ranges, so the text's own nodes are left alone.
function highlightMatches() {
  const terms = searchTerms();
  const [pattern, found] = [new RegExp(anyOf(terms), "gi"), new Highlight()];
  for (const { firstChild: text } of terms.length ? document.querySelectorAll(".prose") : []) {
    for (const { 0: match, index } of text?.data.matchAll(pattern) ?? []) {
      const ends = { startOffset: index, endOffset: index + match.length };
      found.add(new StaticRange({ startContainer: text, endContainer: text, ...ends }));
    }
  }
  CSS.highlights.set("match", found);
}
