// The viewer's side panel: all else that is known of a sample.

const field = (name, ...content) =>
  present(content).length > 0 && html("section", {}, caption(name), content);
const textField = (name, text) => field(name, text && prose(text));
const folded = (name, text) =>
  html("details", {}, html("summary", { class: "caption" }, name), html("pre", {}, text));

function renderDetails(input, point, sample) {
  const facts = [
    `id ${input.id}`,
    `row ${input.row}`,
    sample && `seed ${sample.seed}`,
    sample?.width && `${sample.width}×${sample.height}`,
    sample?.seconds && `${figure(sample.seconds)} device-seconds`,
  ];
  show(
    "details",
    sample &&
      !sample.error &&
      field(
        "Scores",
        report.metrics.map((metric, index) => scoreLine(metric, sample, index)),
      ),
    field(
      "Warnings",
      warningsOf(sample).map((warning) => prose(warning, "warning")),
    ),
    // The stage has these unless a picture fills it.
    sample?.image && [
      input.turns
        ? field("Conversation", input.turns.map(turnBlock))
        : textField("Prompt", sample.prompt ?? input.prompt),
      textField("Reference", input.reference),
      textField("Thought", sample.think),
    ],
    (sample?.image || sample?.text) && textField("Recaption", sample.recaption),
    textField("Probabilities", sample?.probabilities?.map(figure).join(", ")),
    field(
      "Sample",
      html(
        "div",
        {},
        present(facts).map((fact, index) => [index && " · ", html("span", { class: "fact" }, fact)]),
      ),
    ),
    !isSingle && field("Point", prose(point.label)),
    sample
      ? field("Redo this sample", command(redoCommand(sample)))
      : field("Finish the run", command(point.command)),
    folded("Input row", input.source),
    folded("Settings", point.settings.join("\n")),
  );
}

function scoreLine(metric, sample, index) {
  const score = scoreOf(sample, index);
  const text = score === null ? (sample.scores[index] ?? "unscored") : figure(score);
  return html(
    "div",
    { class: "pair" },
    html("span", {}, metric.name),
    html(score === null ? "i" : "b", {}, text),
  );
}

// The parts that many samples share are stored once.
const redoCommand = ({ redo }) =>
  redo.map((part) => (typeof part === "number" ? report.commands[part] : part)).join(" ");

function command(text) {
  const code = html("pre", { id: "command" }, text);
  const copy = async ({ currentTarget: button }) => {
    getSelection().selectAllChildren(code); // Where the clipboard is closed, Ctrl+C is left.
    const isCopied = await navigator.clipboard?.writeText(text).then(
      () => true,
      () => false,
    );
    button.textContent = isCopied ? "Copied" : "Selected";
  };
  return [code, html("button", { click: copy }, "Copy")];
}
