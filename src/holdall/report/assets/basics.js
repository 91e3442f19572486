// The data, and what every page uses to show it. Text reaches the document only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const pageData = JSON.parse(byId("data").textContent);

const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// As the command line prints it: rounded up, so that a budget still works as shown.
function formatSize(bytes) {
  const power = [4, 3, 2, 1].find((each) => bytes >= 1024 ** each) ?? 0;
  return `${Math.ceil((bytes * 10) / 1024 ** power) / 10} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function formatSeconds(seconds) {
  return seconds < 1 ? `${Number((seconds * 1000).toPrecision(3))} ms` : `${Number(seconds.toPrecision(3))} s`;
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function addShape(svg, tag, attributes, text = "") {
  const made = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return Object.assign(made, { textContent: text });
}

const propertyOf = (name) => `--${name.toLowerCase().replaceAll(" ", "-")}`;

const colours = new Map();
function colour(name) {
  if (!colours.has(name)) {
    colours.set(name, getComputedStyle(document.documentElement).getPropertyValue(propertyOf(name)).trim());
  }
  return colours.get(name);
}

// Takes the system's theme, until the button chooses the other. `repaint` is for what has read its colours.
function followTheme(repaint = () => {}) {
  const [root, prefersDark] = [document.documentElement, matchMedia("(prefers-color-scheme: dark)")];
  const setTheme = (isDark) => {
    root.classList.toggle("dark", isDark);
    colours.clear();
    repaint();
  };
  setTheme(prefersDark.matches);
  prefersDark.addEventListener("change", (event) => setTheme(event.matches));
  byId("theme").addEventListener("click", () => setTheme(!root.classList.contains("dark")));
}

const inkOn = (kind) => (["weights", "gradients"].includes(kind) ? "#ffffff" : "#1b1e23");
const swatch = (name) => element("span", { className: "swatch", style: `background: var(${propertyOf(name)})` });
const legend = (names) => names.map((name) => element("li", {}, swatch(name), name));

// `parts` maps a kind to its bytes. A bar of `fullBytes` fills its container.
function stackedBar(parts, fullBytes) {
  const shown = Object.entries(parts).filter(([, bytes]) => bytes > 0);
  const total = sum(shown.map(([, bytes]) => bytes));
  const segments = shown.map(([name, bytes]) => {
    const style = `flex-grow: ${(1000 * bytes) / total}; background: var(${propertyOf(name)})`;
    return Object.assign(element("span", { style }), { kind: name, bytes });
  });
  const bar = element("div", { className: "bar" }, ...segments);
  bar.style.width = `max(2px, ${(100 * total) / fullBytes}%)`;
  explainOnHover(bar, formatSize(total), partRows(shown));
  return bar;
}

const partRows = (parts) => parts.map(([name, bytes]) => [[swatch(name), name], formatSize(bytes)]);

// `rows` pair a label with a value. Each is a text or a list of nodes.
function showTooltip({ clientX, clientY }, title, rows) {
  const tooltip = byId("tooltip");
  const cells = rows.flatMap((row) => row.map((cell, index) => element(index ? "dd" : "dt", {}, ...[cell].flat())));
  tooltip.replaceChildren(element("strong", {}, title), element("dl", {}, ...cells));
  tooltip.hidden = false;
  tooltip.style.left = "0";
  const beside = (at, size, room) => Math.max(4, at + 16 + size < room ? at + 16 : at - 16 - size);
  const { offsetWidth, offsetHeight } = tooltip;
  tooltip.style.left = `${beside(clientX, offsetWidth, document.documentElement.clientWidth)}px`;
  tooltip.style.top = `${beside(clientY, offsetHeight, innerHeight)}px`;
}

function hideTooltip() {
  byId("tooltip").hidden = true;
}

function explainOnHover(target, title, rows) {
  target.addEventListener("pointermove", (event) => showTooltip(event, title, rows));
  target.addEventListener("pointerleave", hideTooltip);
}
