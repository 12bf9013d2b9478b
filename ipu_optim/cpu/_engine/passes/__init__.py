"""The rewrites that turn a traced program into the one that runs, in their order.

Each is a function from a `Library` to another, and changes none of the definitions that it is given.
"""
