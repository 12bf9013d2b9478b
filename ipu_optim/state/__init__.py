"""An optimizer's variables, and the one way in which saved values get back into them.

a file ─► formats/ ─► Raw ─► normalize ─► Snapshot ─┐
                                                    ├─► plan_restore ─► Plan ─► Store.apply
                  what this optimizer keeps: Layout ┘
"""
