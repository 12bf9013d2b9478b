"""Runs Graphcore's own tests and programs on the CPU fallback. docs/project/checks.md has the results."""
