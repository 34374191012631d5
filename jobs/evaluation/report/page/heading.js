// What was run, how much of it is done, and what went wrong.

const LISTED_CAUSES = 3;

function renderHeading() {
  const total = (name) => sum(report.points.map((point) => point[name]));
  const models = distinct(present(report.points.map((point) => point.model)));
  const facts = [
    distinct(report.points.map((point) => point.modality)).join(", "),
    models.length > 2
      ? counted(models.length, "model")
      : models.map((model) => clipped(model, 100)).join(", "),
    !isSingle && counted(report.points.length, "point"),
    `${count(total("done"))} of ${counted(total("wanted"), "sample")} done`,
  ];
  const gaps = ["failed", "missing"].filter(total).map((status) => {
    const click = () => {
      go({ status, page: 0 });
      $("list").scrollIntoView();
    };
    return [" · ", html("button", { class: "link bad", click }, `${count(total(status))} ${status}`)];
  });
  const causes = report.failures
    .slice(0, LISTED_CAUSES)
    .map(([cause, n]) => `${clipped(cause, 80)} (${count(n)})`);
  const more = report.failures.length > LISTED_CAUSES ? ", and more" : "";
  document.title = `${report.title} · genbatch`;
  show("title", report.title);
  show("totals", present(facts).join(" · "), gaps);
  const notes = present([report.notes, causes.length && `Failures: ${causes.join(", ")}${more}.`]);
  show(
    "notes",
    notes.map((note) => html("li", {}, note)),
  );
}
