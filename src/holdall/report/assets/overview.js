// The two answers at the top: what fills the memory, and what other budgets would cost.

const BARGAIN = 1.1; // A smaller budget is pointed out if it takes no more than this times as long.

const currentPoint = plan.points.find((point) => point.is_current);
const freePoint = plan.points.at(-1);
const totalBytes = (peak) => sum(Object.values(plan.peaks[peak]));
const slowdown = (point) => point.estimated_seconds / freePoint.estimated_seconds || 1;

function timeCost(point, baseline) {
  const ratio = slowdown(point) / slowdown(baseline);
  const percent = Math.round(100 * (ratio - 1));
  if (percent < 1) return "at about the same speed";
  return percent < 100 ? `for about ${percent}% more time` : `for about ${ratio.toFixed(1)}× the time`;
}

function showHeadline() {
  const work = plan.unit === "step" ? "A training step" : "A run";
  const [held, free] = ["current", "unbudgeted"].map((peak) => formatSize(totalBytes(peak)));
  byId("inputs").textContent = plan.inputs.join(" · ");
  byId("headline").textContent =
    held === free
      ? `${work} takes ${held} at full speed`
      : `${work} takes ${held} instead of ${free}, ${timeCost(currentPoint, freePoint)}`;
}

function showPeaks() {
  const rows = [
    ["plain", "Plain plan", "a buffer for each value"],
    ["unbudgeted", "No budget", "buffers reused"],
    ["current", "This plan", `${formatSize(currentPoint.budget_bytes)} budget`],
  ];
  if (totalBytes("current") === totalBytes("unbudgeted")) rows.splice(1, 2, ["current", "This plan", "buffers reused"]);
  const most = Math.max(...rows.map(([peak]) => totalBytes(peak)));
  const cells = rows.flatMap(([peak, title, note]) => [
    element("div", {}, title, element("span", { className: "note" }, note)),
    element("div", { className: "size" }, formatSize(totalBytes(peak))),
    element("div", {}, stackedBar(plan.peaks[peak], most)),
  ]);
  byId("peaks").replaceChildren(...cells);
  for (const segment of byId("peaks").querySelectorAll(".bar span")) {
    if (segment.offsetWidth < 62 || !KINDS.includes(segment.kind)) continue;
    segment.textContent = formatSize(segment.bytes);
    segment.style.color = inkOn(segment.kind);
  }
  const present = [OVERHEAD, ...KINDS].filter((kind) => plan.peaks.plain[kind] > 0);
  if (rows.some(([peak]) => plan.peaks[peak].gaps > most / 200)) present.push("gaps");
  for (const list of document.querySelectorAll(".kinds")) list.replaceChildren(...legend(present));
  byId("cause").textContent = plan.cause;
  byId("levers").textContent = plan.levers;
  byId("batch").textContent = plan.batchLimits;
}

function verdict() {
  const [smallest] = plan.points;
  if (plan.points.length === 1) return "No smaller plan was found.";
  if (smallest.is_current) {
    return `This is the plan of --budget min. Full speed takes ${formatSize(freePoint.budget_bytes)}.`;
  }
  const offer = (point) => `${formatSize(point.budget_bytes)} ${timeCost(point, currentPoint)}`;
  const bargain = plan.points.find((point) => slowdown(point) <= BARGAIN * slowdown(currentPoint));
  const offers = [smallest, currentPoint].includes(bargain) ? [smallest] : [bargain, smallest];
  return `Compared with this plan: ${offers.map(offer).join(", or ")}. That is the plan of --budget min.`;
}

function pointCells(point) {
  const { flops, recomputed_flops } = plan.figures;
  const share = (100 * point.recomputed_flops) / (flops - recomputed_flops);
  return {
    budget: formatSize(point.budget_bytes),
    estimate: formatSeconds(point.estimated_seconds),
    relative: `${slowdown(point).toFixed(2)}×`,
    recomputed: share > 0 ? `${share < 0.1 ? "<0.1" : share.toFixed(1)}%` : "–",
    read: point.read_bytes ? formatSize(point.read_bytes) : "–",
    written: point.written_bytes ? formatSize(point.written_bytes) : "–",
  };
}

function showPoints() {
  const row = (tag, texts, className) => element("tr", { className }, ...texts.map((text) => element(tag, {}, text)));
  byId("verdict").textContent = verdict();
  byId("points").replaceChildren(
    row("th", Object.keys(pointCells(freePoint)), ""),
    ...plan.points.map((point) => row("td", Object.values(pointCells(point)), point.is_current ? "current" : "")),
  );
}

// Time against budget. The budgets are spaced by their ratios, and the time starts at zero.
function showCurve() {
  const curve = byId("curve");
  const { width, height } = curve.getBoundingClientRect();
  const [left, right, top, bottom] = [62, width - 30, 34, height - 24];
  const [least, most] = [plan.points[0], freePoint].map((point) => Math.log(point.budget_bytes || 1));
  const slowest = Math.max(...plan.points.map(slowdown));
  const shareOf = (point) => (most > least ? (Math.log(point.budget_bytes) - least) / (most - least) : 0.5);
  const xOf = (point) => left + (right - left) * shareOf(point);
  const yOf = (ratio) => bottom - ((bottom - top) * ratio) / slowest;
  const add = (tag, attributes, text) => addShape(curve, tag, attributes, text);

  curve.replaceChildren();
  for (const ratio of [0, 1]) {
    add("line", { x1: left - 28, x2: width, y1: yOf(ratio), y2: yOf(ratio) });
    add("text", { class: "tick", x: left - 34, y: yOf(ratio) + 4 }, ratio ? "1×" : "0");
  }
  add("polyline", { points: plan.points.map((point) => `${xOf(point)},${yOf(slowdown(point))}`).join(" ") });
  const labelled = [];
  for (const point of new Set([currentPoint, plan.points[0], freePoint, ...plan.points])) {
    const [x, y, { budget, ...cells }] = [xOf(point), yOf(slowdown(point)), pointCells(point)];
    const mark = point.is_current ? "current" : "";
    add("line", { x1: x, x2: x, y1: y, y2: bottom });
    explainOnHover(add("circle", { class: mark, cx: x, cy: y, r: mark ? 6 : 3.5 }), budget, Object.entries(cells));
    if (labelled.some((other) => Math.abs(other - x) < 51)) continue;
    labelled.push(x);
    add("text", { class: mark, x, y: bottom + 16 }, budget);
    add("text", { class: mark || "value", x, y: y - 11 }, cells.relative);
    if (mark) add("text", { class: mark, x, y: y - 24 }, "this plan");
  }
}
