"""One parser a file format. Each `parse(text, source)` returns scalars, lists and `Table`s, and runs no code."""
