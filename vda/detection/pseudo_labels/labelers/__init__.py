"""Pseudo-labelers that are independent of the teacher."""
