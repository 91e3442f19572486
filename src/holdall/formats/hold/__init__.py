"""The .hold format: a safetensors file whose header also carries a graph. docs/hold-format.md defines it."""

FORMAT_VERSION = 2
FIRST_WITH_ENCODINGS = 2  # A file that has none states format 1, so that an earlier Holdall may read it.
FORMAT_KEY, GRAPH_KEY, LAYOUTS_KEY, METADATA_KEY = (
    f"holdall.{name}" for name in ("format", "graph", "layouts", "metadata")
)
TRAINING_KEY = "holdall.training"
MEASURED_CONDITIONS = "measured_conditions"
MAX_NESTING = 32  # Of branches and loop bodies.
PLAIN_LAYOUT = "plain"
PANEL_LAYOUTS = ("panels16", "transposed_panels16")  # By whether the panels are those of the transpose.
PAGE_BYTES = 4096
FOLDER_MODEL = "__model__"  # The model of a folder, under the name that Fluid gives it.
