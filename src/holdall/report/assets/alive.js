// What is in memory at one step, by layer. A layer opens to show its buffers.

const LISTED_LAYERS = 12;
const SMALLEST_SHARE = 0.005; // Of the largest layer. Smaller ones share a row.
const LISTED_BUFFERS = 30;

const bytesOf = (list) => sum(list.map((buffer) => buffers.size[buffer]));

function bufferRow(name, bytes, note) {
  const cells = [element("span", {}, ...name), element("span", { className: "size" }, formatSize(bytes))];
  return element("div", { className: "buffer" }, ...cells, element("span", { className: "note" }, note));
}

function bufferRows(list) {
  const rows = list.slice(0, LISTED_BUFFERS).map((buffer) => {
    const note = [buffers.type[buffer], buffers.fate[buffer]].filter(Boolean).join(" · ");
    return bufferRow([swatch(buffers.kind[buffer]), buffers.name[buffer]], buffers.size[buffer], note);
  });
  const rest = list.slice(LISTED_BUFFERS);
  return rest.length ? [...rows, bufferRow([counted(rest.length, "smaller buffer")], bytesOf(rest), "")] : rows;
}

function layerRow({ layer, list, bytes }, mostBytes) {
  const parts = Object.fromEntries(KINDS.map((kind) => [kind, 0]));
  for (const buffer of list) parts[buffers.kind[buffer]] += buffers.size[buffer];
  const summary = element(
    "summary",
    {},
    element("span", {}, layer),
    element("span", { className: "size" }, formatSize(bytes)),
    element("div", {}, stackedBar(parts, mostBytes)),
  );
  const row = element("details", {}, summary);
  const fill = () => row.childElementCount === 1 && row.append(...bufferRows(list));
  summary.addEventListener("click", fill); // "toggle" may come after the row is painted open.
  row.addEventListener("toggle", fill);
  return row;
}

function layersAliveAt(step) {
  const lists = new Map();
  for (const buffer of allBuffers) {
    if (buffers.lower[buffer] > step || step >= buffers.upper[buffer]) continue;
    if (!lists.has(buffers.layer[buffer])) lists.set(buffers.layer[buffer], []);
    lists.get(buffers.layer[buffer]).push(buffer);
  }
  const layers = [...lists].map(([layer, list]) => ({ layer, list, bytes: bytesOf(list) }));
  layers.sort((a, b) => b.bytes - a.bytes);
  const large = layers.filter(({ bytes }) => bytes >= SMALLEST_SHARE * layers[0].bytes);
  const listed = Math.min(large.length, LISTED_LAYERS);
  if (layers.length <= listed + 1) return layers;
  const rest = layers.splice(listed);
  const list = rest.flatMap((each) => each.list).sort((a, b) => buffers.size[b] - buffers.size[a]);
  return [...layers, { layer: counted(rest.length, "other layer"), list, bytes: bytesOf(list) }];
}

function chooseStep(step) {
  view.chosenStep = step;
  const layers = layersAliveAt(step);
  const mostBytes = Math.max(...layers.map(({ bytes }) => bytes));
  const isPeak = step === plan.peakStep;
  byId("alive-title").textContent = `Alive at ${isPeak ? "the peak" : `call ${step.toLocaleString("en")}`}`;
  byId("alive-note").textContent =
    `${formatSize(sum(layers.map(({ bytes }) => bytes)))}, ` +
    `during the ${steps.phase[step]} ${steps.op[step]} of ${steps.layer[step]}`;
  byId("to-peak").hidden = isPeak;
  byId("alive").replaceChildren(...layers.map((layer) => layerRow(layer, mostBytes)));
  redraw();
}
