// Fills in the report of a fine-tuning. A part that the task has no figures for stays hidden.

const report = pageData;
const LINE_COLOURS = ["weights", "scratch", "gradients", "recomputed", "activations", "backward"];
const MIB = 2 ** 20;

const cell = (tag, className, ...children) => element(tag, { className }, ...children);
const heading = (names, texts) => names.map((name, index) => cell("th", index < texts ? "text" : "", name));
const heldOut = (name) => report.evaluations.filter((each) => each[name] != null).map((each) => [each.step, each[name]]);

function showTable(id, note, rows) {
  const section = byId(id);
  section.hidden = false;
  section.querySelector(".note").textContent = note;
  section.querySelector("table").replaceChildren(...rows.map((cells) => element("tr", {}, ...cells)));
}

function showFigures() {
  const { step, ...figures } = report.kept;
  const [first] = report.evaluations;
  for (const [name, value] of Object.entries(figures)) {
    const tile = element("li", {}, cell("span", "note", name), element("strong", {}, rounded(value)));
    if (first[name] != null && first.step !== step) {
      const isWorse = report.lowerIsBetter.includes(name) ? value > first[name] : value < first[name];
      const when = first.step ? `after step ${first.step}` : "before training";
      tile.append(cell("span", isWorse ? "note worse" : "note", `${rounded(first[name])} ${when}`));
    }
    byId("figures").append(tile);
  }
}

function showClasses() {
  const share = (value) => cell("td", "", value.toFixed(3));
  const bar = (value) => element("div", { className: "share" }, element("span", { style: `width: ${100 * value}%` }));
  const rows = report.classes.map(({ name, precision, recall, f1, support }) => [
    cell("td", "text", name),
    ...[precision, recall, f1].map(share),
    cell("td", "", bar(f1)),
    cell("td", "", support.toLocaleString("en")),
  ]);
  showTable("classes", report.classNote, [heading(["class", "precision", "recall", "F1", "", "support"], 1), ...rows]);
}

// A cell's colour goes by its share of its row, so that a rare class shows as clearly as a common one.
function showConfusion({ names, counts }) {
  const rows = counts.map((row, truth) => [
    cell("th", "", element("span", { title: names[truth] }, names[truth])),
    ...row.map((count, taken) => {
      const share = count / (sum(row) || 1);
      const ink = `var(${propertyOf(taken === truth ? "scratch" : "gradients")})`;
      const box = cell("td", count ? "" : "empty", count.toLocaleString("en"));
      if (count) box.style.background = `color-mix(in srgb, ${ink} ${12 + 63 * share}%, transparent)`;
      const facts = [["true", names[truth]], ["predicted", names[taken]], ["of its row", `${rounded(100 * share)}%`]];
      explainOnHover(box, counted(count, "label"), facts);
      return box;
    }),
  ]);
  const above = ["", ...names].map((name) => cell("th", "", element("span", { title: name }, name)));
  showTable("confusion", "Rows are true, and columns predicted.", [above, ...rows]);
  byId("confusion").querySelector("table").className = `matrix${names.join("").length > 48 ? " upright" : ""}`;
  if (names.length > 12) for (const id of ["classes", "confusion"]) byId(id).classList.add("wide");
}

function showConfused(pairs) {
  const rows = pairs.map((pair) => pair.map((each, index) => cell("td", index < 2 ? "text" : "", each.toLocaleString("en"))));
  const note = pairs.length ? "The mistakes that are made most often." : "No class is taken for another.";
  showTable("confusion", note, pairs.length ? [heading(["true class", "predicted as", "count"], 2), ...rows] : []);
}

function thumbnail({ shape: [height, width, channels], levels }) {
  const canvas = element("canvas", { width, height, className: "thumbnail" });
  const [bytes, image] = [atob(levels), new ImageData(width, height)];
  const level = (at) => (at % 4 === 3 ? 255 : bytes.charCodeAt((at >> 2) * channels + ((at % 4) % channels)));
  image.data.set(image.data.map((_, at) => level(at)));
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function showMistakes({ title, note, rows }) {
  const shown = rows.some((row) => row.text || row.picture) ? ["example"] : [];
  const keys = Object.keys(rows[0]?.cells ?? {});
  const kindOf = (key) => (rows.every((row) => !Number.isNaN(Number(row.cells[key]))) ? "" : "text");
  const example = (row) => cell("td", "text example", row.picture ? thumbnail(row.picture) : element("bdi", {}, row.text));
  const header = [...heading(["where", ...shown], 2), ...keys.map((key) => cell("th", kindOf(key), key))];
  const body = rows.map((row) => [
    cell("td", "text place", row.place),
    ...shown.map(() => example(row)),
    ...keys.map((key) => cell("td", kindOf(key), row.cells[key] ?? "")),
  ]);
  byId("mistakes").querySelector("h2").textContent = title;
  showTable("mistakes", note, rows.length ? [header, ...body] : []);
}

// Perplexity only repeats the loss, and would flatten any other line.
const measureNames = Object.keys(report.kept ?? {}).filter((name) => !["step", ...report.lowerIsBetter].includes(name));

function drawCharts() {
  const mark = report.choice ? { x: report.kept.step, label: "kept" } : null;
  const bySteps = { xText: (step) => `step ${Math.round(step).toLocaleString("en")}`, xStep: 1, mark };
  const losses = [
    { name: "training", colour: "activations", points: report.losses },
    { name: "held out", colour: "weights", points: heldOut("loss"), hasDots: true },
  ];
  drawChart(byId("loss"), losses, bySteps);
  const measures = measureNames.map((name, index) => {
    return { name, colour: LINE_COLOURS[index % LINE_COLOURS.length], points: heldOut(name), hasDots: true };
  });
  if (measures.length) drawChart(byId("measures"), measures, bySteps);

  const { points, budget, firstStep } = report.memory;
  const column = (index) => points.map((point) => [point[0], point[index] / MIB]);
  const isNear = budget && budget < 4 * points.at(-1)[2]; // A far one would flatten the rest.
  const memory = [
    { name: "the most so far", colour: "backward", points: column(2) },
    { name: "in use", colour: "weights", points: column(1) },
    { name: "budget", colour: "alert", points: isNear ? points.map(([at]) => [at, budget / MIB]) : [], isDashed: true },
  ];
  const units = { xText: (seconds) => `${rounded(seconds)} s`, yText: (size) => `${rounded(size)} MiB` };
  drawChart(byId("memory"), memory, { ...units, isFromZero: true, mark: { x: firstStep, label: "training begins" } });
}

byId("headline").textContent = report.headline;
byId("choice").textContent = report.choice;
byId("settings").append(...report.settings.map((line) => cell("p", "note", line)));
byId("memory").querySelector("p.note").textContent = report.memory.note;
byId("loss").querySelector("p.note").textContent = report.kept
  ? ""
  : "Nothing was held out, so this does not show how the model does on new examples. For that, train with --eval 10%.";
byId("measures").hidden = !measureNames.length;
byId("loss").classList.toggle("wide", !measureNames.length);
if (report.kept) showFigures();
if (report.classes) showClasses();
if (report.confusion) showConfusion(report.confusion);
else if (report.confused) showConfused(report.confused);
else byId("classes").classList.add("wide");
if (report.mistakes) showMistakes(report.mistakes);
followTheme();
addEventListener("resize", drawCharts);
drawCharts();
