"""The methods that a Keras model gains in the scope of an `IPUStrategy`, and how it runs there."""
