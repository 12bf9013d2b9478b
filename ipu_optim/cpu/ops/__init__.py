"""The ops of the fallback, in the modules where Graphcore has them."""
