"""The step's own accumulation, where no pipeline or wrapper does it.

Each call adds one micro-batch to a window, and the call that fills the window makes the update. A window knows how
many micro-batches it holds and at which loss scale. It therefore stays right when a restore, or another model's
update, changes the count or the scale before it is full.
"""
