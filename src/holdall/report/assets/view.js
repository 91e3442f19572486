// What the two charts share: the part of the plan that is in view, a canvas with axes, and the gestures.

class Span {
  constructor(whole, narrowest) {
    this.whole = Math.max(whole, 1);
    this.narrowest = Math.min(narrowest, this.whole);
    this.show(0, this.whole);
  }

  show(start, length) {
    this.length = clamp(length, this.narrowest, this.whole);
    this.start = clamp(start + (length - this.length) / 2, 0, this.whole - this.length);
  }

  at(share) {
    return this.start + share * this.length;
  }

  shareOf(value) {
    return (value - this.start) / this.length;
  }

  // What lies at `share` of the way across stays there.
  zoom(factor, share = 0.5) {
    const length = clamp(this.length / factor, this.narrowest, this.whole);
    this.show(this.at(share) - share * length, length);
  }

  pan(share) {
    this.show(this.at(share), this.length);
  }
}

const view = {
  steps: new Span(stepCount, 6),
  offsets: new Span(plan.figures.arena_bytes, 256),
  chosenStep: plan.peakStep,
  chosenBuffer: null,
  matches: null, // The buffers that the search has found, if there is a search.
};

const painters = [];
let isRedrawDue = false;

function redraw() {
  if (isRedrawDue) return;
  isRedrawDue = true;
  requestAnimationFrame(paint);
}

function paint() {
  isRedrawDue = false;
  for (const painter of painters) painter();
}

// Multiples of `base` to some power, times one of `factors`: no more than `most` of them.
function ticks(start, length, most, base, factors) {
  const unit = base ** Math.max(Math.floor(Math.log(length / most) / Math.log(base)), 0);
  const gap = unit * factors.find((factor) => length / (unit * factor) <= most);
  const first = Math.ceil(start / gap);
  return Array.from({ length: Math.floor((start + length) / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

const inPixels = (length) => Math.round(length * devicePixelRatio);

const AXIS_WIDTH = 76;

class Chart {
  constructor(id, top, below) {
    Object.assign(this, { canvas: byId(id), top, below, left: AXIS_WIDTH });
    this.pen = this.canvas.getContext("2d");
  }

  clear() {
    const { canvas, pen } = this;
    this.width = Math.max(canvas.clientWidth - this.left - 1, 40);
    this.height = Math.max(canvas.clientHeight - this.top - this.below, 40);
    this.right = this.left + this.width;
    this.bottom = this.top + this.height;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight].map(inPixels);
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    pen.clearRect(0, 0, canvas.clientWidth, canvas.clientHeight);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
  }

  xOf(step) {
    return this.left + this.width * view.steps.shareOf(step);
  }

  // How far across and up the plot the pointer is.
  sharesAt({ clientX, clientY }) {
    const box = this.canvas.getBoundingClientRect();
    return [(clientX - box.left - this.left) / this.width, (this.bottom - (clientY - box.top)) / this.height];
  }

  stepAt(event) {
    return clamp(Math.floor(view.steps.at(clamp(this.sharesAt(event)[0], 0, 1))), 0, stepCount - 1);
  }

  text(words, x, y, align = "left", fill = colour("muted")) {
    Object.assign(this.pen, { textAlign: align, fillStyle: fill }).fillText(words, x, y);
  }

  // As many of a name's last parts as fit, since that is where names differ. A bare number would say nothing.
  shortened(name, room) {
    const parts = name.slice(-200).split(/(?<=[./])/);
    while (parts.length && this.pen.measureText(parts.join("")).width > room) parts.shift();
    return /\D/.test(parts.join("")) ? parts.join("") : "";
  }

  line(x1, y1, x2, y2, name, dashes = []) {
    const { pen } = this;
    const crisp = (at) => Math.floor(at) + 0.5;
    pen.beginPath();
    pen.moveTo(crisp(x1), crisp(y1));
    pen.lineTo(crisp(x2), crisp(y2));
    pen.setLineDash(dashes);
    Object.assign(pen, { strokeStyle: colour(name), lineWidth: 1 }).stroke();
    pen.setLineDash([]);
  }

  byteAxis(start, length) {
    const marks = ticks(start, length, 6, 2, [1, 2]);
    const areDistinct = new Set(marks.map(formatSize)).size === marks.length;
    for (const bytes of marks) {
      const y = this.bottom - (this.height * (bytes - start)) / length;
      const label = areDistinct || bytes === marks[0] ? formatSize(bytes) : `+${formatSize(bytes - marks[0])}`;
      this.line(this.left - 4, y, this.right, y, "rule");
      this.text(label, this.left - 8, y, "right");
    }
  }

  stepAxis(y) {
    this.text("kernel call", this.left - 8, y, "right");
    for (const step of ticks(view.steps.start, view.steps.length, Math.max(this.width / 90, 1), 10, [1, 2, 5, 10])) {
      const x = this.xOf(step + 0.5);
      if (x > this.left + 12 && x < this.right - 20) this.text(step.toLocaleString("en"), x, y, "center");
    }
  }

  // Returns where the line is, if it is in view.
  markChosenStep() {
    const x = this.xOf(view.chosenStep + 0.5);
    if (x < this.left || x > this.right) return null;
    this.line(x, this.top, x, this.bottom, "ink", [2, 3]);
    return x;
  }

  // `ranges` are what this chart zooms and moves: the steps, and perhaps the offsets.
  listen(ranges, { onHover, onLeave = hideTooltip, onChoose }) {
    const { canvas } = this;
    const change = (action) => {
      ranges.forEach(action);
      onLeave();
      redraw();
    };
    let held = null;
    let hasDragged = false;
    canvas.addEventListener("pointerdown", (event) => {
      [held, hasDragged] = [this.sharesAt(event), false];
    });
    canvas.addEventListener("pointermove", (event) => {
      if (!held || !event.buttons) return onHover(event);
      const now = this.sharesAt(event);
      hasDragged ||= Math.hypot((now[0] - held[0]) * this.width, (now[1] - held[1]) * this.height) > 4;
      if (!hasDragged) return;
      change((range, axis) => range.pan(held[axis] - now[axis]));
      held = now;
    });
    canvas.addEventListener("pointerleave", () => {
      held = null;
      onLeave();
    });
    canvas.addEventListener("click", (event) => hasDragged || onChoose(this.stepAt(event)));
    canvas.addEventListener("dblclick", (event) => change((range, axis) => range.zoom(3, this.sharesAt(event)[axis])));
    const onWheel = (event) => {
      if (!event.ctrlKey && !event.metaKey) return; // A plain wheel still scrolls the page.
      event.preventDefault();
      const factor = Math.exp(-clamp(event.deltaY, -30, 30) / 100);
      change((range, axis) => range.zoom(factor, clamp(this.sharesAt(event)[axis], 0, 1)));
    };
    canvas.addEventListener("wheel", onWheel, { passive: false });
    canvas.addEventListener("keydown", (event) => {
      const factor = { "+": 2, "=": 2, "-": 0.5, 0: 0 }[event.key];
      const shift = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowDown: [0, -1], ArrowUp: [0, 1] }[event.key];
      if ((factor === undefined && !shift) || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      change((range, axis) => (shift ? range.pan(shift[axis] / 5) : range.zoom(factor)));
    });
  }
}
