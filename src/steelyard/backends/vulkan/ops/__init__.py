"""The kernel of each op: what it supports, its scratch and its lowering in `X.py`, its device code in `X.slang`.

Plans import these modules, so none may import NumPy or the bindings.
"""
