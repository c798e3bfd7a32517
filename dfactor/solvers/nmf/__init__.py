"""Every non-negative fit: X ~ W H, and its form for tensors.

`problem` says what is asked and found, `penalty` what is added to the loss, and `dispatch` which
solver takes which case.
"""
