"""Running a user's model or data for a check, without a trace."""
