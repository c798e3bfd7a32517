"""Every non-negative fit: X ~ W H, and its form for tensors.

`problem` says what is asked and found, `penalty` what is added to the loss, and `dispatch` which
solver takes which case. A start comes from `sample`; `starts` adapts it for `weighted`.

A gap is a missing value, energy a sum of squares, and a length a Euclidean norm. The long factor
is the one with a row for each row of the blocks.
"""
