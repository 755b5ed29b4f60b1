"""What watches a run from outside its steps: signals, stalls and the status file."""
