"""Guards against devices that compute or communicate wrongly."""
