"""Reading CSV, TSV and JSON Lines, and finding their texts and labels."""
