"""Adaptation methods, one per module. base.py defines the contract and options.py lists them."""
