// The viewer's main part: what went in and what came out, side by side.

const ENLARGED_BELOW = 256;

function renderStage(input, sample) {
  const pictures = present([sample?.inputs, sample?.image && { ...sample.image, role: "output" }]);
  const words = present(stageWords(input, sample));
  const gallery = html(
    "div",
    { class: "gallery" },
    pictures.map((each) => largePicture(each, pictures.length > 1)),
  );
  // Beside text the pictures have half the room.
  gallery.style.setProperty(
    "--columns",
    Math.min(pictures.length, Math.ceil(Math.sqrt(pictures.length * 2))),
  );
  show("stage", pictures.length && gallery, words.length && html("div", { class: "dialogue" }, words));
}

function largePicture(picture, isLabelled) {
  // A tiny picture is shown with square pixels, and not blurred.
  const load = ({ target }) => target.classList.toggle("enlarged", target.naturalWidth < ENLARGED_BELOW);
  const image = () => html("img", { src: picture.full, alt: picture.role, load });
  return html(
    "figure",
    {},
    picture.lost
      ? html("div", { class: "lost" }, picture.lost)
      : html("a", { href: picture.full, target: "_blank", title: "Open the file" }, image()),
    isLabelled && html("figcaption", { class: "caption" }, picture.role),
  );
}

function stageWords(input, sample) {
  if (sample?.image) return [];
  const turns = input.turns ?? [{ role: "prompt", text: sample?.prompt ?? input.prompt }];
  const answer = !sample
    ? { role: "missing", text: "Not generated yet." }
    : sample.error
      ? { role: "failed", text: sample.error }
      : { role: "output", text: visible(answerOf(sample)) };
  return [
    turns.map(turnBlock),
    sample?.think && turnBlock({ role: "thought", text: sample.think }),
    html(
      "div",
      { class: "answers" },
      turnBlock(answer),
      input.reference && turnBlock({ role: "reference", text: input.reference }),
    ),
  ];
}
