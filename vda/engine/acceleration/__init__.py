"""Optimized layers and CUDA graphs, whose results match the stock layers' up to rounding."""
