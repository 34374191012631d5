// One sample at full size, with all that is known of it.
"use strict";

let viewed = null;

function openViewer(row, point, number) {
  viewed = { row, point, number };
  const sample = row.cells[point]?.[number];
  renderStage(sample, row.cells[point] ? "Not generated yet." : "This point has no such row.");
  renderDetails(row, report.points[point], number, sample);
  if (!$("viewer").open) $("viewer").showModal();
}

const pictureLink = (picture, address, alt) =>
  html("a", { href: picture.full, target: "_blank", title: "Open the file" }, html("img", { src: address, alt }));

function renderStage(sample, absence) {
  if (!sample) return show("stage", html("p", { class: "quiet" }, absence));
  if (sample.error) return show("stage", html("p", { class: "bad" }, sample.error));
  if (!sample.image) return show("stage", html("p", {}, sample.text ?? sample.recaption ?? sample.think));
  const link = pictureLink(sample.image, sample.image.full, "The generated image");
  // A tiny image is enlarged by a whole factor, which keeps its pixels square.
  const zoom = Math.floor(512 / Math.max(sample.width, sample.height));
  if (zoom > 1) fill(link.firstChild, { width: sample.width * zoom, class: "enlarged" }, []);
  show("stage", link);
}

function renderDetails(row, point, number, sample) {
  const field = (name, ...content) => content[0] && [html("h3", {}, name), html("div", {}, ...content)];
  const folded = (name, text) => html("details", {}, html("summary", {}, name), html("pre", {}, text));
  const inputs = (sample?.inputs ?? []).map((picture) => pictureLink(picture, picture.thumbnail, "An input image"));
  const facts = [
    `id ${row.id}`,
    `row ${row.row}`,
    `sample ${number}`,
    sample && `seed\u00a0${sample.seed}`,
    sample?.width && `${sample.width}×${sample.height}`,
  ];
  const scores = report.metrics.map((metric, index) => {
    const score = sample?.scores?.[index] ?? "unscored";
    return `${metric.name}: ${typeof score === "number" ? decimal(score) : score}`;
  });
  const warnings = [...(sample?.warnings ?? []), ...(sample?.cut ? ["cut at the token limit"] : [])];
  const settings = Object.entries(point.settings).map(
    ([key, value]) => `${key}=${typeof value === "string" ? value : JSON.stringify(value)}`,
  );
  show(
    "details",
    html("h2", {}, point.label),
    html("p", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
    field("Prompt", sample?.prompt ?? row.prompt),
    field("Input", inputs.length ? inputs : null),
    field("Thought", sample?.think),
    field("Recaption", sample?.recaption),
    field("Probabilities", sample?.probabilities?.map(decimal).join(", ")),
    field("Warnings", warnings.join("\n")),
    field("Scores", scores.join("\n")),
    sample ? field("Redo this sample", command(sample.redo)) : field("Finish the run", command(point.command)),
    folded("Input row", row.source),
    folded("Settings", settings.join("\n")),
  );
}

function command(text) {
  const code = html("pre", { id: "command" }, text);
  const copy = async (event) => {
    const button = event.currentTarget;
    getSelection().selectAllChildren(code); // Where the clipboard is closed, Ctrl+C is left.
    await navigator.clipboard?.writeText(text);
    button.textContent = navigator.clipboard ? "Copied" : "Selected";
  };
  return [code, html("button", { click: copy }, "Copy")];
}

function stepViewer(event) {
  let { row, point, number } = viewed;
  const across = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const down = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!(across || down) || event.altKey || event.metaKey) return;
  event.preventDefault();
  if (across) {
    if (!report.points[(point += across)]) return;
    number = Math.min(number, report.points[point].samples - 1);
  } else if ((number += down) < 0 || number >= report.points[point].samples) {
    if (!(row = view.rows[view.rows.indexOf(row) + down])) return;
    number = down > 0 ? 0 : report.points[point].samples - 1;
  }
  openViewer(row, point, number);
}
