"""Whole jobs, such as fine-tuning on a table, and the budget of the whole process."""
