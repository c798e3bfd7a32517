"""Non-negative factor regression, Y ~ X W D (Kato, Tsuchida and Yadohisa, 2019).

X is times by inputs, Y times by targets, W inputs by components and D components by targets.
"""
