"""The two ways of running an algorithm: a rule that declares its state, and a stock optimizer that makes its own."""
