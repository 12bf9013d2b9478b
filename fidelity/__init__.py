"""Runs Graphcore's own tests and programs on the CPU fallback. docs/checks.md says how, and gives the results."""
