"""Private. Work on parallel lists of tensors. Row i is the i-th tensor of every list, and a column is one list.

A job is a Python function that is traced once. It then runs as one kernel, or through torch's operators.
"""
