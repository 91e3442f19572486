// Line charts, with axes at round numbers and a tooltip for the nearest points.

const rounded = (number) => Number(number.toPrecision(4)).toLocaleString("en", { maximumSignificantDigits: 4 });

// About `count` multiples of 1, 2 or 5 times a power of ten, which reach to both ends or beyond.
function ticksOver(least, most, count, smallest = 0) {
  const rough = Math.max((most - least || 1) / count, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((each) => each * power >= rough);
  const first = Math.floor(least / step);
  const length = Math.max(Math.ceil(most / step - 1e-9) - first, 1) + 1;
  return Array.from({ length }, (_, index) => (first + index) * step);
}

// Each of `lines` has a name, the name of its colour, and its points as [x, y]. `mark` is an upright line with a label.
function drawChart(section, lines, { xText, yText = rounded, xStep = 0, mark, isFromZero }) {
  const chart = section.querySelector("svg");
  const { width, height } = chart.getBoundingClientRect();
  const [left, right, top, bottom] = [64, width - 14, 20, height - 24];
  const drawn = lines.filter((line) => line.points.length);
  const [xs, ys] = [0, 1].map((axis) => drawn.flatMap((line) => line.points.map((point) => point[axis])));
  if (isFromZero || !ys.length) ys.push(0);
  const end = Math.max(0, ...xs) || 1;
  const levels = ticksOver(Math.min(...ys), Math.max(...ys), 5, Math.abs(Math.max(...ys)) / 500);
  const xOf = (x) => left + ((right - left) * x) / end;
  const yOf = (y) => bottom - ((bottom - top) * (y - levels[0])) / (levels.at(-1) - levels[0]);
  const add = (tag, attributes, text) => addShape(chart, tag, attributes, text);

  chart.replaceChildren();
  for (const level of levels) {
    add("line", { x1: left, x2: right, y1: yOf(level), y2: yOf(level) });
    add("text", { class: "tick", x: left - 8, y: yOf(level) + 4 }, yText(level));
  }
  for (const x of ticksOver(0, end, width / 110, xStep).filter((each) => each <= end)) {
    add("text", { x: Math.min(xOf(x), right - 12), y: bottom + 17 }, xText(x));
  }
  if (mark) {
    add("line", { class: "mark", x1: xOf(mark.x), x2: xOf(mark.x), y1: top - 4, y2: bottom });
    add("text", { x: Math.min(xOf(mark.x), right - 12), y: top - 8 }, mark.label);
  }
  for (const { points, colour, hasDots, isDashed } of drawn) {
    const ink = `var(${propertyOf(colour)})`;
    const style = `stroke: ${ink}; stroke-dasharray: ${isDashed ? "5 4" : "none"}`;
    add("polyline", { style, points: points.map(([x, y]) => `${xOf(x)},${yOf(y)}`).join(" ") });
    for (const [x, y] of points.length === 1 || (hasDots && points.length <= 50) ? points : []) {
      add("circle", { style: `fill: ${ink}`, cx: xOf(x), cy: yOf(y), r: 3.5 });
    }
  }
  const keys = drawn.map((line) => element("li", {}, swatch(line.colour), line.name));
  section.querySelector(".legend").replaceChildren(...keys);

  chart.onpointerleave = hideTooltip;
  chart.onpointermove = (event) => {
    const nearest = (points, x) => points.reduce((a, b) => (Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a));
    const pointed = (end * (event.clientX - chart.getBoundingClientRect().left - left)) / (right - left);
    const [x] = nearest([[0], ...drawn.flatMap((line) => line.points)], pointed);
    const near = drawn.map((line) => [line, nearest(line.points, x)]).filter(([, at]) => Math.abs(at[0] - x) < end / 50);
    showTooltip(event, xText(x), near.map(([line, at]) => [[swatch(line.colour), line.name], yText(at[1])]));
  };
}
