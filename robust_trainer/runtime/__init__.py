"""Plumbing that every layer uses: files, ranks and random generators."""
