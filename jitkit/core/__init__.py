"""What every layer stands on: state, metadata, devices, tolerances, progress and atomic writes."""
