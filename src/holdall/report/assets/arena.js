// The arena as a map of offset against time.
//
// Buffers never overlap, so writing their pixels directly costs one pass over the picture and one over the list,
// however many there are. A call to the canvas for each would not keep up.

const arena = new Chart("arena", 6, 22);
const arenaBuffers = Int32Array.from(buffers.offset.keys()).filter((buffer) => buffers.offset[buffer] >= 0);
const kindNumbers = Uint8Array.from(buffers.kind, (kind) => KINDS.indexOf(kind));
let picture = null;

// A pixel of a colour, faded towards the card's.
function pixel(name, strength) {
  const channel = (hex, index) => parseInt(hex.slice(1 + 2 * index, 3 + 2 * index), 16);
  const mixed = (index) => strength * channel(colour(name), index) + (1 - strength) * channel(colour("card"), index);
  return new Uint32Array(Uint8ClampedArray.of(mixed(0), mixed(1), mixed(2), 255).buffer)[0];
}

// Draws the listed buffers into the picture, and returns those that have room for a label.
function rasterise(list, strength) {
  const { width, height } = picture;
  const pixels = new Uint32Array(picture.data.buffer);
  const palette = Uint32Array.from(KINDS, (kind) => pixel(kind, strength));
  const { lower, upper, offset, size } = buffers;
  const [firstStep, across] = [view.steps.start, width / view.steps.length];
  const [firstByte, up] = [view.offsets.start, height / view.offsets.length];
  const [labelWidth, labelHeight] = [inPixels(72), inPixels(14)];
  const roomy = [];
  for (const buffer of list) {
    const x1 = (lower[buffer] - firstStep) * across;
    const x2 = (upper[buffer] - firstStep) * across;
    const y2 = height - (offset[buffer] - firstByte) * up;
    const y1 = y2 - size[buffer] * up;
    if (x2 <= 0 || x1 >= width || y2 <= 0 || y1 >= height || offset[buffer] < 0) continue;
    const left = clamp(Math.round(x1), 0, width - 1) | 0;
    const top = clamp(Math.round(y1), 0, height - 1) | 0;
    // A gap of a pixel parts neighbours, where they are large enough to spare it.
    const right = clamp(Math.round(x2) - (x2 - x1 > 3 ? 1 : 0), left + 1, width) | 0;
    const bottom = clamp(Math.round(y2) - (y2 - y1 > 3 ? 1 : 0), top + 1, height) | 0;
    const value = palette[kindNumbers[buffer]];
    for (let row = top * width; row < bottom * width; row += width) {
      for (let at = row + left; at < row + right; at++) pixels[at] = value;
    }
    if (right - left > labelWidth && bottom - top > labelHeight) roomy.push(buffer);
  }
  return roomy;
}

function paintBuffers() {
  const [width, height] = [inPixels(arena.width), inPixels(arena.height)];
  if (picture?.width !== width || picture.height !== height) picture = new ImageData(width, height);
  new Uint32Array(picture.data.buffer).fill(pixel("card", 1));
  if (view.matches) rasterise(arenaBuffers, 0.16);
  const roomy = rasterise(view.matches ?? arenaBuffers, 1);
  arena.pen.putImageData(picture, inPixels(arena.left), inPixels(arena.top));
  for (const buffer of roomy) {
    const [left, top, room, depth] = boxOf(buffer);
    const label = arena.shortened(buffers.name[buffer], room - 10);
    arena.text(label, left + 5, top + depth / 2, "left", inkOn(buffers.kind[buffer]));
  }
}

function boxOf(buffer) {
  const xOf = (step) => clamp(arena.xOf(step), arena.left, arena.right);
  const yOf = (offset) => arena.bottom - arena.height * clamp(view.offsets.shareOf(offset), 0, 1);
  const [left, top] = [xOf(buffers.lower[buffer]), yOf(buffers.offset[buffer] + buffers.size[buffer])];
  return [left, top, xOf(buffers.upper[buffer]) - left, yOf(buffers.offset[buffer]) - top];
}

function paintArena() {
  arena.clear();
  arena.byteAxis(view.offsets.start, view.offsets.length);
  paintBuffers();
  arena.line(arena.left, arena.bottom, arena.right, arena.bottom, "rule");
  arena.stepAxis(arena.bottom + 13);
  arena.markChosenStep();
  if (view.chosenBuffer !== null) {
    Object.assign(arena.pen, { strokeStyle: colour("ink"), lineWidth: 2 }).strokeRect(...boxOf(view.chosenBuffer));
  }
}

// The one under the pointer, or else one within two pixels of it, so that slivers can be hit.
function bufferAt(event) {
  const [across, up] = arena.sharesAt(event);
  const [step, place] = [view.steps.at(across), view.offsets.at(up)];
  const { lower, upper, offset, size } = buffers;
  let [nearest, least] = [null, across < 0 || up < 0 ? 0 : 2];
  for (const buffer of arenaBuffers) {
    const beside = (Math.max(lower[buffer] - step, step - upper[buffer], 0) * arena.width) / view.steps.length;
    const apart = Math.max(offset[buffer] - place, place - offset[buffer] - size[buffer], 0);
    const distance = Math.max(beside, (apart * arena.height) / view.offsets.length);
    if (distance < least) [nearest, least] = [buffer, distance];
  }
  return nearest;
}

function chooseBuffer(buffer, pointer) {
  if (buffer !== view.chosenBuffer) redraw();
  view.chosenBuffer = buffer !== null && buffers.offset[buffer] >= 0 ? buffer : null;
  if (buffer === null) return hideTooltip();
  const [kind, offset] = [buffers.kind[buffer], buffers.offset[buffer]];
  const place = offset < 0 ? "outside the arena" : `at offset ${offset.toLocaleString("en")}`;
  const rows = [
    ["kind", [swatch(kind), kind]],
    ["shape", buffers.type[buffer]],
    ["size", `${formatSize(buffers.size[buffer])} ${place}`],
    ["layer", buffers.layer[buffer]],
    ["alive", `calls ${buffers.lower[buffer]} to ${buffers.upper[buffer] - 1}`],
    ["fate", buffers.fate[buffer]],
  ];
  showTooltip(pointer, buffers.name[buffer], rows.filter(([, value]) => value));
}

let searchTexts = null;
let matchNumber = -1;

// A buffer matches if it has every word. The largest come first.
function search(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const fields = [buffers.name, buffers.layer, buffers.kind, buffers.type, buffers.fate];
  searchTexts ??= buffers.name.map((_, buffer) => fields.map((field) => field[buffer]).join(" ").toLowerCase());
  const isMatch = (buffer) => words.every((word) => searchTexts[buffer].includes(word));
  view.matches = words.length ? Int32Array.from(allBuffers).filter(isMatch) : null;
  matchNumber = -1;
  byId("matches").textContent = view.matches ? `${counted(view.matches.length, "buffer")} found` : "";
  chooseBuffer(null);
  redraw();
}

function goToNextMatch() {
  if (!view.matches?.length) return;
  matchNumber = (matchNumber + 1) % view.matches.length;
  const buffer = view.matches[matchNumber];
  const around = (range, start, length, room) => range.show(start - room * length, (2 * room + 1) * length);
  if (buffers.offset[buffer] >= 0) {
    around(view.steps, buffers.lower[buffer], buffers.upper[buffer] - buffers.lower[buffer], 3);
    around(view.offsets, buffers.offset[buffer], buffers.size[buffer], 2);
  }
  byId("matches").textContent = `${matchNumber + 1} of ${counted(view.matches.length, "buffer")}`;
  const box = arena.canvas.getBoundingClientRect();
  chooseBuffer(buffer, { clientX: box.left + arena.left, clientY: box.top });
  redraw();
}

function showArenaNote() {
  const outside = plan.figures.peak_bytes - plan.figures.arena_bytes;
  byId("arena-note").textContent =
    `${counted(arenaBuffers.length, "buffer")} share ${formatSize(plan.figures.arena_bytes)}. ` +
    `Weights that stay in memory, and outputs, take ${formatSize(outside)} more.`;
}
