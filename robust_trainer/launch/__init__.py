"""`robust-trainer run`: guards the trainers of a script that knows nothing of this package."""
