"""What Graphcore's Keras refuses and stock Keras runs. For a model with no IPU options, each is only a warning."""


class Refusal(Exception):
    ag_pass_through = True


class DataRefused(Refusal, ValueError):
    pass


class ModelRefused(Refusal, RuntimeError):
    pass
