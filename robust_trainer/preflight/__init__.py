"""What runs before a job is queued: `check()` and the rehearsal."""
