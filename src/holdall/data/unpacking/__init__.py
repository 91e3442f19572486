"""Unpacks compressed text, workbooks and Parquet files to plain text on disk, once, for the readers of text."""
