"""Files about a run or its results: a web page, a table, and curves for TensorBoard."""
