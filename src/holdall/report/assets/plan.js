// A plan's data, as the parts of its page read it.

const plan = pageData;

const KINDS = ["weights", "optimizer state", "activations", "gradients", "scratch"];
const OVERHEAD = "Python and data";
const PHASES = ["forward", "recomputed", "backward", "update"];

// A column of texts arrives as the distinct ones, and a number for each row.
function table(columns) {
  const expand = (column) => (column.texts ? column.rows.map((number) => column.texts[number]) : column);
  return Object.fromEntries(Object.entries(columns).map(([field, column]) => [field, expand(column)]));
}

const steps = table(plan.steps);
const buffers = table(plan.buffers);
const stepCount = steps.name.length;
const allBuffers = [...buffers.name.keys()].sort((a, b) => buffers.size[b] - buffers.size[a]);
