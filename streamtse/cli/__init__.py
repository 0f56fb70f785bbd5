"""The click commands. Each imports its implementation only when it runs, to keep --help fast."""
