// Memory at each kernel call, stacked by kind, over ribbons for the phase, the layer and the loops.

const RIBBON_PIXELS = 19;
const BANDS = [OVERHEAD, ...KINDS];

// For each band, the bytes at each step.
const levels = Object.fromEntries(BANDS.map((band) => [band, new Float64Array(stepCount + 1)]));
levels[OVERHEAD][0] = plan.allowance.overhead_bytes;
for (const buffer of allBuffers) {
  levels[buffers.kind[buffer]][buffers.lower[buffer]] += buffers.size[buffer];
  levels[buffers.kind[buffer]][buffers.upper[buffer]] -= buffers.size[buffer];
}
for (const level of Object.values(levels)) {
  for (let step = 1; step < stepCount; step++) level[step] += level[step - 1];
}
const heldBytes = Float64Array.from(steps.name, (_, step) => sum(BANDS.map((band) => levels[band][step])));

function stretches(labels) {
  const found = [];
  labels.forEach((label, step) => {
    if (found.at(-1)?.label !== label) found.push({ label, lower: step });
    found.at(-1).upper = step + 1;
  });
  return found;
}

const ribbons = [
  { title: "phase", items: stretches(steps.phase), fill: ({ label }) => label },
  { title: "layer", items: stretches(steps.layer), fill: () => "rule", gap: 1 },
  {
    title: "loops",
    items: plan.loops.map(([lower, upper, iterations]) => ({ lower, upper, label: `${iterations} pieces` })),
    fill: () => OVERHEAD,
    gap: 1,
  },
].filter(({ title, items }) => items.length > (title === "loops" ? 0 : 1));

const timeline = new Chart("timeline", 32, 24 + RIBBON_PIXELS * ribbons.length);

// One for each step in view. Where steps share a pixel, the highest stands for them, so that no peak is lost.
function visibleColumns() {
  const columns = [];
  const end = Math.min(Math.ceil(view.steps.at(1)), stepCount);
  for (let step = Math.floor(view.steps.start); step < end; step++) {
    const x = Math.max(Math.round(timeline.xOf(step)), timeline.left);
    const last = columns.at(-1);
    if (last?.x !== x) columns.push({ x, step, base: 0 });
    else if (heldBytes[step] > heldBytes[last.step]) last.step = step;
  }
  return columns;
}

function paintBands(yOf) {
  const columns = visibleColumns();
  for (const band of BANDS) {
    timeline.pen.fillStyle = colour(band);
    columns.forEach((column, index) => {
      const bottom = Math.round(yOf(column.base));
      const top = Math.round(yOf((column.base += levels[band][column.step])));
      const width = (columns[index + 1]?.x ?? timeline.right) - column.x;
      if (top < bottom) timeline.pen.fillRect(column.x, top, width, bottom - top);
    });
  }
}

function paintRibbon({ title, items, fill, gap = 0 }, index) {
  const y = timeline.bottom + 5 + RIBBON_PIXELS * index;
  timeline.text(title, timeline.left - 8, y + 8, "right");
  for (const item of items) {
    const [left, right] = [item.lower, item.upper].map((step) =>
      clamp(Math.round(timeline.xOf(step)), timeline.left, timeline.right),
    );
    if (right <= left) continue;
    timeline.pen.fillStyle = colour(fill(item));
    timeline.pen.fillRect(left, y, Math.max(right - left - gap, 1), 16);
    if (right - left < 16) continue;
    const ink = colour(["recomputed", "update"].includes(fill(item)) ? "card" : "ink");
    timeline.text(timeline.shortened(item.label, right - left - 6), (left + right) / 2, y + 8, "center", ink);
  }
}

// A level that would flatten the chart is named at the top instead.
function paintLimits(limits, ceiling, yOf) {
  const above = [];
  for (const { label, bytes, pen, align } of limits) {
    const words = `${label} ${formatSize(bytes)}`;
    if (bytes > ceiling) {
      above.push(`${words} (${(bytes / totalBytes("current")).toFixed(1)}× this plan)`);
      continue;
    }
    timeline.line(timeline.left, yOf(bytes), timeline.right, yOf(bytes), pen, [6, 3]);
    timeline.text(words, timeline[align], yOf(bytes) - 8, align, colour(pen));
  }
  return above;
}

function paintTimeline() {
  const limits = [{ label: "plain plan", bytes: totalBytes("plain"), pen: "muted", align: "right" }];
  const budget = plan.allowance.budget_bytes;
  if (budget !== null) limits.unshift({ label: "budget", bytes: budget, pen: "alert", align: "left" });
  const reach = Math.max(1.6 * totalBytes("current"), byId("to-scale").checked ? totalBytes("plain") : 0);
  const highest = Math.max(totalBytes("current"), ...limits.map(({ bytes }) => (bytes <= reach ? bytes : 0)), 1);
  const ceiling = 1.08 * highest;

  timeline.clear();
  const yOf = (bytes) => timeline.bottom - (timeline.height * bytes) / ceiling;
  timeline.byteAxis(0, ceiling);
  paintBands(yOf);
  ribbons.forEach(paintRibbon);
  timeline.stepAxis(timeline.bottom + timeline.below - 9);
  const above = paintLimits(limits, highest, yOf);
  const x = timeline.markChosenStep();
  if (x !== null) {
    const label = `${view.chosenStep === plan.peakStep ? "peak " : ""}${formatSize(heldBytes[view.chosenStep])}`;
    timeline.text(label, clamp(x, timeline.left + 48, timeline.right - 48), timeline.top - 9, "center", colour("ink"));
  }
  if (above.length) timeline.text(`↑ ${above.join(", ")}`, timeline.right, 7, "right");
}

function describeStep(event) {
  const step = timeline.stepAt(event);
  const parts = BANDS.map((band) => [band, levels[band][step]]).filter(([, bytes]) => bytes > 0);
  const pieces = steps.iterations[step] > 1 ? `, in ${counted(steps.iterations[step], "piece")}` : "";
  showTooltip(event, `${formatSize(heldBytes[step])} at call ${step.toLocaleString("en")}`, [
    ...partRows(parts.reverse()),
    ["layer", steps.layer[step]],
    ["node", steps.name[step]],
    ["work", `${steps.phase[step]} ${steps.op[step]}${pieces}`],
    ["shapes", steps.shapes[step]],
  ]);
}
