// One sample, or one of its input pictures, as it stands in the grid.

const TILE_TEXT_LENGTH = 800;

const tileId = ({ row, point, number }) => `tile-${row.place}-${point}-${number}`;
const thumbnail = (picture, alt) => html("img", { loading: "lazy", src: picture.thumbnail, alt });

function sampleTile(place) {
  const sample = place.row.cells[place.point].samples[place.number];
  const kind = !sample ? "missing" : sample.error ? "failed" : sample.image ? "image" : "text";
  const words = sample ? (sample.error ?? visible(answerOf(sample) || sample.think)) : "Not generated";
  const [score, warnings] = [scoreOf(sample, view.metric), warningsOf(sample)];
  return html(
    "button",
    { id: tileId(place), class: `tile ${kind}`, click: () => go({ open: place }, "viewing") },
    kind === "image"
      ? thumbnail(sample.image, clipped(place.row.prompt, 100))
      : html("div", { class: "face" }, prose(clipped(words, TILE_TEXT_LENGTH))),
    html(
      "div",
      { class: "foot" },
      score !== null && html("span", { class: "score" }, figure(score)),
      score === null && sample?.scores && !sample.error && html("span", {}, "unscored"),
      warnings.length && html("span", { class: "flag", title: warnings.join("\n") }, "!"),
    ),
  );
}

// It opens the sample that was made from it.
function inputTile(picture, place) {
  return html(
    "button",
    {
      class: classes("tile input", picture.lost && "lost"),
      tabindex: -1,
      click: () => go({ open: place }, "viewing"),
    },
    picture.lost ? html("div", { class: "face" }, prose(picture.lost)) : thumbnail(picture, picture.role),
    html("div", { class: "foot" }, picture.role),
  );
}

function tileGroup(kind, columns, tiles) {
  const group = html("div", { class: kind }, tiles);
  group.style.setProperty("--columns", columns);
  return group;
}
