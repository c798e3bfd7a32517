"""Long tables, with a record for each cell or comparison."""
