"""One question a module. Each has `run(effort)`, which yields tables."""
