"""From sizes and costs to a checked schedule with offsets. Nothing here knows what an op does."""
