"""Thin click commands. Each imports what it drives only when it runs, so that --help is quick."""
